"""The estimators of format 1, whose many fitted attributes become one fitted model."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace as Record
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpd_models.labels import show
from bpd_models.priors import Empirical
from bpd_prob.archive.format1.bags import BagHead
from bpd_prob.archive.format1.learners import StoredRidge
from bpd_prob.archive.format1.targets import stored_target
from bpd_prob.archive.records import build, class_of, require_fields

_ARGUMENTS = "target bounds label_scale point inference random_state device"
_FITTED = "index_ seed_ labels_ territory_ fingerprints_ problem_ posterior_"
# Attributes that only some fits set, and that an estimator still has.
_KEPT = ("n_features_in_", "feature_names_in_", "reading_")


class Estimator(NamedTuple):
    """An estimator's `tag`, its own `arguments` and fitted `attributes`, and its `step`."""

    tag: str
    arguments: str
    attributes: str
    step: Callable[[Record], Any]


def migrate(name: str, fields: dict[str, Any]) -> Any:
    """Today's estimator. Arguments that were added since have their defaults."""
    known, attributes = ESTIMATORS[name], {k: fields[k] for k in _KEPT if k in fields}
    arguments, fitted = f"{_ARGUMENTS} {known.arguments}".split(), f"{_FITTED} {known.attributes}"
    # An estimator that another one wraps is also stored unfitted, as that one's argument.
    if any(field.endswith("_") for field in fields):
        require_fields(name, fields, [*arguments, *fitted.split()], [*_KEPT, "correlation_"])
        attributes["fitted_"] = known.step(Record(**fields))
        if fields.keys() & {"design_", "heads_"}:  # Only bag models have these.
            key = [level for level in fields["index_"].names if isinstance(level, str)]
            attributes["reading_"] = attributes.get("reading_", {}) | {"bag": key}
    else:
        require_fields(name, fields, arguments)
    given = class_of(known.tag)().get_params(deep=False) | {k: fields[k] for k in arguments}
    return build(known.tag, given | {"attributes": attributes, "metadata_requests": {}})


def _fitted(tag: str, old: Record, target: Any, **own: Any) -> Any:
    """A fitted model with its `own` fields, and those that every kind has."""
    problem = old.problem_
    # The shrinkage program now derives these two from the rows.
    constants = {k: v for k, v in problem.constants.items() if k != "distinct_sizes"}
    rows = {k: v for k, v in problem.rows.items() if k != "size_index"}
    shared = {
        "labels": old.labels_,
        "target": target,
        "training_range": old.territory_,
        "seed": old.seed_,
        "constants": constants,
        "init": problem.init,
        "coords": problem.coords,
        "training": _training_data(old.index_, rows, old.fingerprints_),
        "posterior": old.posterior_,
        "notes": {},
    }
    return build(tag, shared | own)


def _training_data(index: pd.Index, rows: dict[str, Any], fingerprints: np.ndarray) -> Any:
    return build("training-data/1", {"index": index, "rows": rows, "fingerprints": fingerprints})


def _target(old: Record, train: Any, extrapolates: Any = False) -> Any:
    return stored_target(train, old.labels_, old.bounds, old.label_scale, extrapolates)


def _embedding_model(tag: str, facts: Callable[[Record], dict[str, str]], old: Record) -> Any:
    sizes = np.quantile(old.problem_.rows["size"], [0, 0.5, 1])
    own = {"design": old.design_, "initial": old.pilot_, "sizes": sizes, "facts": facts(old)}
    return _fitted(tag, old, _target(old, old.train_prior_), point_errors={}, **own)


def _penalty_facts(old: Record) -> dict[str, str]:
    return {"penalty": show((old.pilot_.ridge.noise / old.pilot_.ridge.weight_scale) ** 2)}


def _shrinkage_facts(old: Record) -> dict[str, str]:
    learned = {True: ["kernel", "landmarks", "representers"], False: []}
    names = learned[old.learn] if isinstance(old.learn, bool) else old.learn
    covariance = f"{old.design_.eta:.4g} × {old.prior_covariance} covariance"
    return {
        "prior on embeddings": f"GP({old.prior_mean} mean, {covariance})",
        "within-bag covariance": f"{old.design_.within_scale:.4g} × pooled",
        "learned by backpropagation": ", ".join([names] if isinstance(names, str) else names)
        or "nothing",
    }


def _bayesian_pd(old: Record) -> Any:
    summed = isinstance(old.problem_.constants["label_prior"], Empirical)
    method = "smoothed bmc" if old.method == "bmc" and not summed else old.method
    own = {"features": old.features_, "method": method, "has_signal": old.has_signal_}
    own |= {"facts": {}, "calibration": None, "draws_needed": 100}
    target = _target(old, old.train_prior_, old.has_signal_)
    return _fitted("fitted-bayesian-pd/1", old, target, **own)


def _bag_regressor(old: Record) -> Any:
    rest = old.simplex_.rest if old.simplex_ else None
    columns = [d for d in range(np.size(old.labels_.scale)) if d != rest]
    heads = tuple(_head(old, *pair) for pair in zip(old.heads_, columns, strict=True))
    target = _target(old, None) if np.ndim(old.labels_.scale) else heads[0].target
    own = {"embedder": old.viewer_, "covariates": old.covariates_, "heads": heads}
    correlation = getattr(old, "correlation_", None)
    return _fitted("format1-bags/1", old, target, correlation=correlation, **own)


def _head(old: Record, head: Record, column: int) -> BagHead:
    stage = head.stage
    ranking = pd.DataFrame(stage.ranking, index=["held-out R²", "weight"]).T
    chosen = ranking["weight"][ranking["weight"] > 0].sort_values(ascending=False)
    facts = {
        "chosen": ", ".join(f"{name} ({weight:.2f})" for name, weight in chosen.items()) or "none",
        "held-out R²": f"{head.r_squared:.3f}, before the evidence is fitted",
        "bag size": "sets the noise" + (", and is a covariate" if old.use_bag_size else " only"),
    }
    if -head.labels.count * np.log1p(1e-12 - head.r_squared) <= 8:
        facts["no signal"] = "the bags say little about the label: predictions are the target prior"
    effects = pd.DataFrame({"moves predictions by": head.covariate_effects}, old.covariates_.names)
    return BagHead(
        column=column,
        target=stored_target(head.train_prior, head.labels, head.bounds, old.label_scale),
        evidence=head.evidence,
        experts=stage.members,
        forest=stage.doubter,
        error_centre=stage.doubt_centre,
        projection=StoredRidge(stage.design.gains, stage.projection, -stage.centre),
        weights=stage.weights,
        typical_size=stage.typical_size,
        score_variance=head.score_variance,
        facts=facts,
        tables={"Embeddings": ranking.round(3), "Covariates": effects},
    )


def _debiased_regressor(old: Record) -> Any:
    stage, guard, rows = old.stage_, old.guard_, old.calibration_.rows
    errors = stage.doubt or Record(models=(), centre=0.0, spread=1.0)
    facts = {"held-out R²": f"{stage.r_squared:.3f}, on {len(old.index_):,} rows"}
    if stage.slope:
        facts["chosen"] = f"reweighting ({stage.blend:.0%}) and correction ({guard.strength:.0%})"
    else:
        facts["no signal"] = (
            "the features say little about the label: predictions are the target prior"
        )
    return _fitted(
        "format1-table/1",
        old,
        _target(old, old.train_prior_),
        learner=stage.plain,
        reweighted=stage.reweighted,
        reweighting=stage.blend,
        line=(stage.intercept, stage.slope),
        error_models=errors.models,
        error_units=(errors.centre, errors.spread),
        correction=guard.strength,
        widening=guard.widening,
        moves=guard.moves,
        calibration=_training_data(pd.RangeIndex(len(rows["y"])), rows, np.empty(0, np.uint64)),
        calibration_evidence=old.calibration_.constants["evidence"],
        score_range=np.quantile(old.problem_.rows["score"], [0, 1]),
        tradeoff=old.tradeoff_,
        facts=facts,
    )


_KERNEL = "n_landmarks kernel length_scale"
_PRIORS = "noise weight_scale intercept_prior noise_prior weight_scale_prior"
_EMBEDDED = "train_prior_ design_ pilot_"
_SHRUNK = (
    f"{_KERNEL} {_PRIORS} use_bag_size representers prior_mean prior_covariance eta within_scale "
    "learn",
    _EMBEDDED,
    partial(_embedding_model, "fitted-shrinkage/1", _shrinkage_facts),
)

ESTIMATORS = {
    "bpd_prob.estimators.rbf_network.RBFNetwork": Estimator(
        "rbf-network/1",
        f"{_KERNEL} use_bag_size penalty",
        _EMBEDDED,
        partial(_embedding_model, "fitted-rbf-network/1", _penalty_facts),
    ),
    "bpd_prob.estimators.blr.BLR": Estimator(
        "blr/1",
        f"{_KERNEL} {_PRIORS} use_bag_size",
        _EMBEDDED,
        partial(_embedding_model, "format1-blr/1", lambda old: {}),
    ),
    "bpd_prob.estimators.shrinkage.Shrinkage": Estimator("shrinkage/1", *_SHRUNK),
    "bpd_prob.estimators.shrinkage.BDR": Estimator("bdr/1", *_SHRUNK),
    "bpd_prob.estimators.bayesian_pd.estimator.BayesianPD": Estimator(
        "bayesian-pd/1",
        f"{_KERNEL} {_PRIORS} method shared_noise n_components",
        "train_prior_ features_ has_signal_",
        _bayesian_pd,
    ),
    "bpd_prob.estimators.bag_regressor.BagRegressor": Estimator(
        "bag-regressor/1",
        "embedding nonlinear n_landmarks use_bag_size shares",
        "simplex_ covariates_ viewer_ heads_",
        _bag_regressor,
    ),
    "bpd_prob.estimators.debiased.estimator.DebiasedRegressor": Estimator(
        "debiased-regressor/1",
        "estimator cv",
        "train_prior_ stage_ calibration_ learner_estimates_ positions_ guard_ tradeoff_",
        _debiased_regressor,
    ),
}
