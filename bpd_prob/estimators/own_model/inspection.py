"""Reading a user's function: its library, its sites, and whether it is a regression model."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from bpd_models.backend import (
    Array,
    Backend,
    Data,
    Parameters,
    Program,
    numpyro_backend,
    pyro_backend,
)
from bpd_models.distributions.evidence import kind_of, unwrapped
from bpd_models.distributions.interface import LabelMethods
from bpd_prob.data import listing
from bpd_prob.estimators.own_model.function import (
    RUNNERS,
    ModelFunction,
    Reached,
    Site,
    call,
    is_label,
    is_latent,
    rows_of,
    skip,
    typical_value,
)

_BACKENDS = {"numpyro": numpyro_backend, "pyro": pyro_backend}
# A positive site of up to this many numbers is taken as a scale.
_MOST_SCALES = 8
_CHECKED_ROWS = 32
_SIGNATURE = "def model(X, y=None), which observes sample('y', distribution, obs=y)"


class _Seen(NamedTuple):
    """One site in one run. `plates` names its axes where it can."""

    shape: tuple[int, ...]
    plates: dict[int, str]
    prior: str | None
    is_scale: bool


def read_function(function: Any, data: Data) -> ModelFunction:
    """Run the function on the training data, and refuse it unless it is a regression model."""
    if not callable(function):
        raise TypeError(f"model must be a NumPyro or Pyro function, {_SIGNATURE}, not {function!r}")
    inputs = {name: value for name, value in data.items() if name != "y"}
    library, n = _library_of(function, inputs), len(data["y"])
    sites, labels = _sites(function, library, inputs, data["y"].shape)
    try:
        fewer, _ = _sites(function, library, rows_of(inputs, np.arange(n - 1)), data["y"][1:].shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            "the model fails on fewer rows than it is fitted to, so it could not predict: pass "
            f"everything that has an entry for each row as a column of X ({error})"
        ) from error
    row_axes = _row_axes(sites, fewer, n)
    # A derived value by row would hold the training inputs, and is found again from X.
    kept = {name: seen for name, seen in sites.items() if seen.prior or name not in row_axes}
    latent = {name: seen for name, seen in kept.items() if seen.prior}
    if not latent.keys() - row_axes.keys():
        raise ValueError(
            "the model has no latent site that the rows share, so there is nothing to fit"
        )
    scales = [name for name, seen in latent.items() if seen.is_scale]
    return ModelFunction(
        function,
        library,
        dims={name: _dims(name, seen, row_axes.get(name)) for name, seen in kept.items()},
        priors={name: str(seen.prior) for name, seen in latent.items()},
        row_axes={name: axis for name, axis in row_axes.items() if name in latent},
        scales=tuple(scales) if len(scales) < len(latent) else (),
        label_shape=data["y"].shape[1:],
        **labels,
    )


def _row_axes(sites: dict[str, _Seen], fewer: dict[str, _Seen], n: int) -> dict[str, int]:
    """The axis of each site that changes between a run on n rows and a run on `fewer`."""
    axes = {}
    for name, seen in sites.items():
        changed = np.flatnonzero(np.not_equal(seen.shape, fewer.get(name, seen).shape)).tolist()
        counts_rows = not seen.prior or [seen.shape[axis] for axis in changed] in ([], [n])
        if name not in fewer or not counts_rows:
            raise ValueError(
                f"the site {name!r} depends on the number of rows, but has no one axis of rows: "
                "use one site in a plate over the rows, or take its size from outside the model"
            )
        if changed:
            axes[name] = changed[0]
    return axes


def _library_of(function: Callable[..., Any], data: Data) -> str:
    """The library that sees the function's first site. Those already imported are tried first."""
    if isinstance(function, Program):
        return "numpyro"
    imported, errors = [name for name in RUNNERS if name in sys.modules], []

    def first_site(backend: Backend, data: Data) -> None:
        with ExitStack() as stack:
            for name in imported:
                stack.enter_context(_BACKENDS[name]().intercept(_stopping(name)))
            call(function, backend, data, None)

    for library in [*imported, *(name for name in RUNNERS if name not in imported)]:
        imported = list({*imported, library})
        try:
            import_module(RUNNERS[library]).run_for_shapes(first_site, data)
        except Reached as reached:
            return reached.args[0]
        # A function may fail in any way on the other library's arrays.
        except Exception as error:
            errors.append(error)
    if len(errors) == len(RUNNERS):
        raise TypeError(
            "the model fails before its first site, on the arrays of either library "
            f"({errors[0]!r}; {errors[1]!r}): write it as {_SIGNATURE}"
        ) from errors[0]
    raise ValueError(f"the model samples nothing from NumPyro or Pyro: write it as {_SIGNATURE}")


def _stopping(library: str) -> Callable[[Site], None]:
    def visit(site: Site) -> None:
        raise Reached(library)

    return visit


def _sites(
    function: Callable[..., Any], library: str, data: Data, shape: tuple[int, ...]
) -> tuple[dict[str, _Seen], dict[str, Any]]:
    """The latent and derived sites, and the fields of `ModelFunction` that describe the labels."""
    found: dict[str, _Seen] = {}
    labels: dict[str, Any] = {}

    def run(backend: Backend, data: Data) -> None:
        def visit(site: Site) -> None:
            _check_site(site)
            if is_label(site):
                labels.update(_describe_labels(site["fn"], shape))
                skip(backend, site, data)
            elif is_latent(site):
                site["value"] = typical_value(backend, site["fn"], data)
                found[site["name"]] = _seen(site, kind_of(unwrapped(site["fn"])))
            elif site["type"] == "deterministic" or (site.get("infer") or {}).get("_deterministic"):
                found[site["name"]] = _seen(site, None)

        with backend.intercept(visit):
            call(function, backend, data, None)

    import_module(RUNNERS[library]).run_for_shapes(run, data)
    if not labels:
        raise ValueError(
            f"without labels, the model has no sample site named 'y', only {listing(found)}: "
            f"write it as {_SIGNATURE}"
        )
    return found, labels


def _seen(site: Site, prior: str | None) -> _Seen:
    shape, plates, is_positive = tuple(np.shape(site["value"])), {}, False
    if prior:
        support, batch = unwrapped(site["fn"]).support, len(site["fn"].batch_shape)
        plates = {batch + f.dim: f.name for f in site["cond_indep_stack"] if f.dim is not None}
        is_positive = hasattr(support, "lower_bound") and not hasattr(support, "upper_bound")
    return _Seen(shape, plates, prior, is_positive and np.prod(shape) <= _MOST_SCALES)


def _dims(name: str, seen: _Seen, row_axis: int | None) -> tuple[str, ...]:
    named = seen.plates | {row_axis: "row"}
    return tuple(named.get(axis, f"{name}_dim_{axis}") for axis in range(len(seen.shape)))


def _check_site(site: Site) -> None:
    name, kind = site.get("name"), site["type"]
    if kind in ("param", "mutable"):
        raise ValueError(
            f"{name!r} is a {kind} site, which has no posterior: give it a prior, with sample"
        )
    if is_latent(site) and site["fn"].support.is_discrete:
        raise ValueError(
            f"the latent site {name!r} is discrete, and the engines follow gradients: sum it out, "
            "for example with MixtureSameFamily"
        )
    sizes = (
        site["args"]
        if kind == "plate"
        else [getattr(site.get("fn"), n, None) for n in ("size", "subsample_size")]
    )
    if sizes[1] not in (None, sizes[0]):
        raise ValueError(
            f"the plate {name!r} subsamples, but every engine uses all rows: drop subsample_size"
        )


def _describe_labels(distribution: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    inner, own = unwrapped(distribution), tuple(distribution.shape())
    lengths = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(
            f"the site 'y' has the shape {own}, but the labels have {shape}: give its parameters "
            "one entry for each row, with no extra axis"
        )
    is_shifted = isinstance(inner, LabelMethods) and inner.evidence is not None
    evidence = inner.evidence if is_shifted else inner
    kind, label_dims = kind_of(evidence), len(shape) - 1
    if len(inner.event_shape) > label_dims:
        raise ValueError(
            f"the site 'y' is one {kind} over all rows, but predictions, LOO and cross-validation "
            "need rows that are independent given the latent sites"
        )
    is_other_vector = bool(evidence.event_shape) and kind != "MultivariateNormal"
    if kind == "Labels" or is_other_vector or (is_shifted and label_dims > len(inner.event_shape)):
        raise ValueError(
            f"a {kind_of(inner)} of this shape cannot be summarised as a prediction. The site 'y' "
            "can be any scalar distribution of the library, a vector of such, a "
            "MultivariateNormal, or Shifted with a prior on the whole label"
        )
    return {
        "kind": kind,
        "is_discrete": bool(evidence.support.is_discrete),
        "label_prior": inner.prior if is_shifted else None,
    }


def check_rows(model: ModelFunction, data: Data) -> None:
    """Refuse a model that observes something other than the labels, or whose rows interact."""
    if model.is_discrete and np.any(data["y"] % 1):
        raise ValueError(
            f"the site 'y' is a {model.kind}, but the label {data['y'][data['y'] % 1 != 0][0]:g} "
            "is not a whole number"
        )
    at = np.unique(np.linspace(0, len(data["y"]) - 1, _CHECKED_ROWS).astype(int))
    among, alone = (probe(model, rows_of(data, each)) for each in (at, 0 * at))
    observed = np.ravel(among.get("observed", np.nan))
    if not np.allclose(observed, data["y"][at].ravel(), 1e-6, 0):
        raise ValueError(
            "the site 'y' must observe the labels as they are, with obs=y. For a model of their "
            "logarithm, observe a LogNormal or a TransformedDistribution"
        )
    if not np.allclose(among["log_prob"][0], alone["log_prob"][0], 1e-6, equal_nan=True):
        raise ValueError(
            "the distribution of a row's label depends on the other rows, as it does if the model "
            "standardises X or uses y, so a prediction would change with its batch: pass "
            "features=StandardScaler(), and compute constants outside the model"
        )


def probe(model: ModelFunction, data: Data) -> dict[str, np.ndarray]:
    """Each row's "log_prob" and "observed" value, at latent values that need no fit."""
    return {name: values[0] for name, values in model.ask(_probe, {}, data).items()}


def _probe(
    model: ModelFunction, backend: Backend, draw: Parameters, data: Data
) -> dict[str, Array]:
    # Off the priors' middle, where weights of zero would hide the inputs.
    site = model.label_site(
        backend, data, lambda site: typical_value(backend, site["fn"], data, 0.3)
    )
    found = {"log_prob": unwrapped(site["fn"]).log_prob(model.observed(backend, data["y"]))}
    return found if site["value"] is None else found | {"observed": site["value"]}
