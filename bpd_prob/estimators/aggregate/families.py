"""Choosing and checking the family of aggregate labels, and reading labels as mean outcomes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bpd_models.labels import LabelSummary
from bpd_models.programs.aggregate import OutcomeFamily
from bpd_prob.data import Bags, counted, listing, notify

FAMILIES = ("normal", "binomial", "poisson", "multinomial")
# Published shares are rounded, so their sums miss the total by about this much of it.
_ROUNDING = 0.0151
# Labels that stand for no whole number of events are counts among this many, which adds no noise.
_FINE = 1e6
# Below this rate, counts of events are as well described by the Poisson family as by the binomial.
_RARE = 0.1
# When this share of the labels suits a family, those that do not may be mistakes.
_NEARLY_ALL = 0.95


def choose_family(name: str, aggregate: str, y: np.ndarray, bags: Bags) -> tuple[str, str]:
    """The family that a `family=` argument stands for, and the reason."""
    if aggregate not in ("mean", "sum"):
        raise ValueError(f"aggregate must be 'mean' or 'sum', not {aggregate!r}")
    if name in FAMILIES:
        return name, "as asked"
    if name != "auto":
        raise ValueError(f"family must be 'auto' or one of {listing(FAMILIES)}, not {name!r}")
    summed, people = aggregate == "sum", bags.total_weights
    if summed and not (_is_whole(y) and y.min() >= 0):
        return "normal", "chosen because the labels are not counts"
    if summed and y.ndim == 1 and not (_is_whole(people) and _RARE < np.max(y / people) <= 1):
        return "poisson", "chosen because the labels count rare events, or events over an exposure"
    share = "binomial" if y.ndim == 1 else "multinomial"
    kind = "rates from 0 to 1" if y.ndim == 1 else "shares of a whole"
    kind = "counts of the areas' people" if summed else kind
    unit = people if summed else np.full(len(y), share_total(y))
    wrong = np.any(list(_faults(share, y, unit, summed).values()), axis=0)
    if not wrong.any():
        return share, f"chosen because the labels are {kind}"
    if wrong.mean() <= 1 - _NEARLY_ALL:
        notify(
            f"the labels are {kind} except in {listing(bags.ids[wrong])}, so the normal family is "
            "used; correct them if they are mistakes, or pass family='normal'"
        )
    return "normal", f"chosen because the labels are not {kind}"


def fit_family(
    name: str, summed: bool, y: np.ndarray, bags: Bags, labels: LabelSummary
) -> OutcomeFamily:
    """The family with its units, or an error that names an area whose label cannot belong to it."""
    dim, people = np.size(labels.scale), bags.total_weights
    if name in ("binomial", "poisson") and dim > 1:
        raise ValueError(
            f"the {name} family takes one label, but y has {dim} columns: use "
            "family='multinomial' for shares of a whole, or fit each column on its own"
        )
    if name == "multinomial" and dim == 1:
        raise ValueError("the multinomial family needs a column of y for each class, not just one")
    total = share_total(y) if name == "multinomial" and not summed else 1.0
    total = _rate_base(y, people) if name == "poisson" and not summed else total
    order = _smallest_first(y) if name == "multinomial" else tuple(range(dim))
    ones = np.ones(dim - (name == "multinomial"))
    limits = {"normal": (-np.inf, np.inf), "poisson": (0.0, np.inf)}.get(name, (0.0, 1.0))
    units = np.asarray(labels.shift), np.asarray(labels.scale)
    family = OutcomeFamily(
        name, summed, False, total, order, np.outer(limits, ones), ones, ones, *units
    )
    outcomes = mean_outcomes(family, y, bags)
    if name == "normal":
        return _with_normal_units(family, outcomes)
    pooled = np.maximum(outcomes.mean(axis=0), 0.5 / people.sum())
    if family.is_share:
        pooled = np.clip(pooled / remainders(pooled), 1e-6, 1 - 1e-6)
    events = y.reshape(len(y), -1) * (people / label_units(family, bags))[:, None]
    slack = (
        _last_digit(y, 0 if name == "poisson" and total > 1 else 2)
        / 2
        * people
        / label_units(family, bags)
    )
    whole = _is_whole(events, slack[:, None]) and (name == "poisson" or _is_whole(people))
    return replace(family, counted=whole, centre=pooled)


def bounded_normal(
    y: np.ndarray, bags: Bags, bounds: np.ndarray | None, shares: bool
) -> OutcomeFamily:
    """The normal family for labels that are means within `bounds` [2, ...], or `shares`.

    Without bounds, a label that lies from 0 to 1 in every area is taken to be a rate.
    """
    columns = y.reshape(len(y), -1)
    ones = np.ones(columns.shape[1] - shares)
    limits, total, order = np.outer((0.0, 1.0), ones), 1.0, tuple(range(columns.shape[1]))
    if shares:
        total, order = share_total(y), _smallest_first(y)
    elif bounds is not None:
        limits = np.reshape(bounds, (2, -1)) * ones
    else:
        is_rate = (columns.min(axis=0) >= 0) & (columns.max(axis=0) <= 1)
        limits = np.where(is_rate, limits, [[-np.inf], [np.inf]])
    units = np.zeros(y.shape[1:]), np.ones(y.shape[1:])
    family = OutcomeFamily("normal", False, False, total, order, limits, ones, ones, *units)
    return _with_normal_units(family, mean_outcomes(family, y, bags))


def mean_outcomes(family: OutcomeFamily, y: np.ndarray, bags: Bags) -> np.ndarray:
    """Checked labels as each area's mean outcome [n, K]. Shares lose their last class."""
    columns, unit = y.reshape(len(y), -1), label_units(family, bags)
    if columns.shape[1] != len(family.order):
        raise ValueError(
            f"y has {counted(columns.shape[1], 'column')}, but the model was fitted to "
            f"{len(family.order)}"
        )
    faults = _faults("multinomial" if family.is_chain else family.name, y, unit, family.summed)
    for fault, wrong in faults.items():
        if wrong.any():
            first = int(np.argmax(wrong))
            size = f" among {unit[first]:g} people" if family.summed else ""
            others = f" (and {counted(wrong.sum() - 1, 'other')})" if wrong.sum() > 1 else ""
            raise ValueError(
                f"area {listing(bags.ids[[first]])}{others} has the label {y[first].tolist()}"
                f"{size}, but {fault}"
            )
    if family.is_chain:
        return (columns / columns.sum(axis=1, keepdims=True))[:, family.order[:-1]]
    return columns / unit[:, None]


def as_labels(family: OutcomeFamily, outcomes: np.ndarray) -> np.ndarray:
    """Mean outcomes [..., K] as those of each label, [...] or [..., D], in the label's units."""
    if family.is_chain:
        rest = (1 - outcomes.sum(axis=-1, keepdims=True)).round(14) + 0.0
        outcomes = np.concatenate([outcomes, rest], axis=-1)[..., np.argsort(family.order)]
    return family.total * (outcomes if family.scale.ndim else outcomes[..., 0])


def remainders(shares: np.ndarray) -> np.ndarray:
    """What the earlier classes leave for each class, from their shares [..., K] of the whole."""
    return np.maximum(1 - np.cumsum(shares, axis=-1) + shares, 1e-9)


def label_units(family: OutcomeFamily, bags: Bags) -> np.ndarray:
    """The factor [n] from an area's mean outcome to its label."""
    return bags.total_weights if family.summed else np.full(len(bags), family.total)


def count_rows(family: OutcomeFamily, bags: Bags) -> dict[str, np.ndarray]:
    """The program's rows that say how many people stand behind each label."""
    fine = np.full(len(bags), _FINE / (family.centre[0] if family.name == "poisson" else 1.0))
    people = bags.total_weights
    trials = np.maximum(np.rint(people), 1.0) if family.is_share else people
    return {
        "sizes": bags.effective_sizes,
        "trials": trials if family.counted else fine,
        "unit": label_units(family, bags),
        "label_variance": np.zeros((len(bags), len(family.centre))),
    }


def in_fitted_order(y: object, names: tuple[str, ...]) -> object:
    """A table of vector labels with its columns in the order of the fit, if it has their names."""
    if isinstance(y, pd.DataFrame) and names and sorted(map(str, y.columns)) == sorted(names):
        return y.rename(columns=str)[list(names)]
    return y


def share_total(y: np.ndarray) -> float:
    """100 for vector labels that look like percentages, and otherwise 1."""
    return 100.0 if y.ndim == 2 and np.median(y.sum(axis=1)) > 10 else 1.0


def sum_to(shares: np.ndarray, total: np.ndarray | float) -> np.ndarray:
    """Whether each row of shares [n, D] adds up to its total, as nearly as rounded shares do."""
    return np.abs(shares.sum(axis=1) / total - 1) <= _ROUNDING


def _faults(name: str, y: np.ndarray, unit: np.ndarray, summed: bool) -> dict[str, np.ndarray]:
    """For each rule of a family, the areas that break it."""
    columns = y.reshape(len(y), -1)
    negative, ratio = np.any(columns < 0, axis=1), columns.sum(axis=1) / unit
    if name == "normal":
        return {}
    if name == "binomial" and not summed:
        rule = "a rate lies from 0 to 1: divide percentages by 100, and for counts pass "
        return {rule + "aggregate='sum'": negative | (ratio > 1)}
    faults = {"a count or a share cannot be negative": negative}
    if name == "binomial":
        rule = "a count cannot exceed the area's people: give their number by counts= or weight="
        faults[rule] = ratio > 1 + 1e-9
    if name == "multinomial":
        whole = "the area's people" if summed else "1 (or 100)"
        rule = f"the classes must sum to {whole}: add a column for the remainder"
        faults[rule] = ~sum_to(columns, unit)
    return faults


def _with_normal_units(family: OutcomeFamily, outcomes: np.ndarray) -> OutcomeFamily:
    units = LabelSummary.fit(outcomes)
    return replace(family, centre=np.asarray(units.shift), spread=np.asarray(units.scale))


def _smallest_first(y: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argsort(y.mean(axis=0), kind="stable").tolist())


def _is_whole(values: np.ndarray, slack: np.ndarray | float = 0.0) -> bool:
    return bool(np.all(np.abs(values - np.rint(values)) <= slack + 1e-7 * np.abs(values) + 1e-9))


def _last_digit(y: np.ndarray, fewest: int) -> float:
    """The step to which labels may have been rounded, if they have at least `fewest` decimals."""
    exact = (d for d in range(fewest, 6) if np.allclose(y, y.round(d), rtol=0, atol=1e-12))
    return 10.0 ** -next(exact, 6)


def _rate_base(y: np.ndarray, exposure: np.ndarray) -> float:
    """100,000 for rates per 100,000, and so on, if only that makes them whole numbers of events."""
    for base in (1e6, 1e5, 1e4, 1e3, 1e2):
        events, slack = y * exposure / base, _last_digit(y, 0) / 2 * exposure / base
        chance = np.prod(np.minimum(2 * slack, 1.0)[events > 0.5])
        if chance < 1e-6 and _is_whole(events, slack):
            return base
    return 1.0
