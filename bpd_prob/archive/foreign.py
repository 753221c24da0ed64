"""Third-party objects, which skops stores and restores without pickle."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any

from sklearn import model_selection

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.trees import check_trees

# What skops does not trust by default but everyday scikit-learn models hold. None of these runs
# code or opens anything. The two kinds of tree hold raw indices, which `check_trees` verifies.
_ALSO_TRUSTED = {
    "collections.OrderedDict",
    "collections.defaultdict",
    "functools.partial",
    "numpy.dtype",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
    *(
        f"{kind.__module__}.{kind.__name__}"
        for kind in vars(model_selection).values()
        if isinstance(kind, type) and hasattr(kind, "get_n_splits")
    ),
}


def dump_foreign(objects: list[Any]) -> tuple[bytes, list[str]]:
    """The objects in skops' format, and the distributions that restoring them may need."""
    import skops.io

    try:
        content = skops.io.dumps(objects)
    except TypeError as error:
        raise ModelFileError(
            f"the model holds an object that cannot be stored without pickle: {error}"
        ) from error
    names = skops.io.get_untrusted_types(data=content)
    if nameless := [name for name in names if "<" in name]:
        raise ModelFileError(
            f"the model holds {', '.join(nameless)}, which could never be loaded: define it with "
            "def at the top level of a module"
        )
    others = {name.partition(".")[0] for name in set(names) - _ALSO_TRUSTED}
    homes = metadata.packages_distributions() if others else {}
    return content, sorted({home for package in others for home in homes.get(package, [])})


def load_foreign(content: bytes, trusted: Iterable[str | type]) -> list[Any]:
    """The objects, unless one is of a type that neither this package nor the caller trusts."""
    import skops.io

    allowed = {t if isinstance(t, str) else f"{t.__module__}.{t.__name__}" for t in trusted}
    names = skops.io.get_untrusted_types(data=content)
    if refused := sorted(set(names) - _ALSO_TRUSTED - allowed):
        raise ModelFileError(
            "it holds types that could run code and are not trusted by default. If you trust the "
            f"file's author, pass trusted={refused}"
        )
    objects = skops.io.loads(content, trusted=names)
    check_trees(objects)
    return objects
