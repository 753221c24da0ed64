"""The function of a `ModelRegressor`. A file holds its name, and the user passes it to `load`."""

from typing import Any

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.values import Codec


def codec(estimator: Any) -> Codec:
    """Takes the estimator's function apart into its name."""
    fit = vars(estimator).get("fitted_")
    own = getattr(estimator, "model", None), getattr(getattr(fit, "model", None), "function", None)
    return Codec(lambda value: any(value is each for each in own), _name, build)


def build(given: Any, name: str) -> Any:
    if not callable(given):
        raise ModelFileError(
            "it was fitted to your own function, whose code a file cannot hold: open it in Python, "
            f"as bp.load(path, model={name})"
        )
    return given


def check(fit: Any) -> None:
    """Refuse any other function than the one that a loaded model was fitted to."""
    try:
        getattr(fit, "check_function", lambda: None)()
    # Another function may fail in any way on these inputs.
    except Exception as error:
        raise ModelFileError(
            f"the function passed as model= is not the one that was fitted ({error}). Its sites, "
            "its constants and any label prior must be the same"
        ) from error


def _name(function: Any) -> list[str]:
    from bpd_prob.estimators.own_model.fitted import function_name

    return [function_name(function)]
