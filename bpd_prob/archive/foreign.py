"""Third-party objects, such as a user's own learner, which skops stores without pickle.

scikit-learn follows a tree's indices without bounds checks, so restored trees are checked here.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import model_selection
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.manifest import LIBRARIES, version_changes

# What skops does not trust by default but everyday scikit-learn models hold. None of these runs
# code or opens anything. The two kinds of tree hold raw indices, which `_check_trees` verifies.
_ALSO_TRUSTED = {
    "collections.OrderedDict",
    "collections.defaultdict",
    "functools.partial",
    "numpy.dtype",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
    "sklearn.utils.validation.check_array",
    *(
        f"{kind.__module__}.{kind.__name__}"
        for kind in vars(model_selection).values()
        if isinstance(kind, type) and hasattr(kind, "get_n_splits")
    ),
}
_TREE_MODULES = ("sklearn.tree", "sklearn.ensemble")
_BITSET_WORDS = 8


def dump_foreign(objects: list[Any]) -> tuple[bytes, list[str]]:
    """The objects in skops' format, and the packages that restoring them may need."""
    import skops.io

    try:
        content = skops.io.dumps(_without_request_cycles(objects))
    except TypeError as error:
        raise ModelFileError(
            f"the model holds an object that cannot be stored without pickle: {error}"
        ) from error
    except RecursionError as error:
        kinds = ", ".join(sorted({type(each).__name__ for each in objects}))
        raise ModelFileError(
            f"the model holds an object that refers to itself, which cannot be stored: see {kinds}"
        ) from error
    names = skops.io.get_untrusted_types(data=content)
    if nameless := [name for name in names if "<" in name]:
        raise ModelFileError(
            f"the model holds {', '.join(nameless)}, which could never be loaded: define it with "
            "def at the top level of a module"
        )
    return content, sorted({name.partition(".")[0] for name in set(names) - _ALSO_TRUSTED})


def _without_request_cycles(objects: list[Any]) -> list[Any]:
    """The objects, or copies in which `set_fit_request`'s records only name their estimator."""
    if not any(isinstance(value, MetadataRequest) for value in _descendants(objects)):
        return objects
    objects = copy.deepcopy(objects)
    for request in [each for each in _descendants(objects) if isinstance(each, MetadataRequest)]:
        for part in (request, *vars(request).values()):
            if not isinstance(getattr(part, "owner", ""), str):
                part.owner = type(part.owner).__name__
    return objects


@dataclass(frozen=True)
class Trust:
    """The types that the caller `allowed`, and the `libraries` that a file was written with."""

    allowed: frozenset[str]
    libraries: dict[str, str]

    @classmethod
    def of(cls, trusted: Iterable[str | type], libraries: dict[str, str]) -> Self:
        names = (t if isinstance(t, str) else f"{t.__module__}.{t.__name__}" for t in trusted)
        return cls(frozenset(names), libraries)

    def load(self, content: bytes) -> list[Any]:
        """The objects, unless one is of a type that neither this package nor the caller trusts."""
        import skops.io

        try:
            names = skops.io.get_untrusted_types(data=content)
            refused = sorted(set(names) - _ALSO_TRUSTED - self.allowed)
            objects = [] if refused else skops.io.loads(content, trusted=names)
        # Another library restores its own objects, and may fail in any way on unknown state.
        except Exception as error:
            raise ModelFileError(
                f"your own learner, or another object that you passed, cannot be restored "
                f"({type(error).__name__}: {error}). "
                + (self._other_versions() or "Either it is damaged, or its class is missing here")
            ) from error
        if refused:
            raise ModelFileError(
                "it holds types that could run code and are not trusted by default. If you trust "
                f"the file's author, pass trusted={refused}. {self._other_versions()}".rstrip(". ")
            )
        _check_trees(objects)
        return objects

    def _other_versions(self) -> str:
        """Advice for a file that was written with other libraries, and otherwise nothing."""
        others = {"python", "bpd-prob", *LIBRARIES} - {"scikit-learn"}
        changes = version_changes({k: v for k, v in self.libraries.items() if k not in others})
        return changes and (
            f"It was saved with {changes}, and a third-party object may load only under the "
            "version that wrote it: install that version, or fit the model again"
        )


def _descendants(root: Any) -> Iterator[Any]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += _children(value)


def _check_trees(root: Any) -> None:
    """Refuse any tree under `root` that points outside its own nodes or its owner's features."""
    pending, seen = [(root, math.inf)], set()
    while pending:
        value, width = pending.pop()
        if (id(value), width) in seen:
            continue
        seen.add((id(value), width))
        kind = type(value)
        # A stack's last estimator sees other features than the stack does.
        if kind.__module__.startswith(_TREE_MODULES) and not hasattr(value, "final_estimator_"):
            if kind.__name__ in _CHECKS and not _CHECKS[kind.__name__](value, width):
                raise ModelFileError("it holds a decision tree whose nodes point outside it")
            # An ensemble checks the input's width once, for all of its trees.
            width = min(width, getattr(value, "n_features_in_", math.inf))
        elif isinstance(value, BaseEstimator):
            width = math.inf
        pending += [(child, width) for child in _children(value)]


def _children(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, partial):
        return [value.args, value.keywords]
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())


def _sound(inner: np.ndarray, left: Any, right: Any, feature: Any, width: float) -> bool:
    """Whether each inner node has later nodes as children, which also rules out cycles."""
    at, children = np.flatnonzero(inner), np.stack([left[inner], right[inner]])
    in_tree = (at < children) & (children < len(inner))
    in_row = (feature[inner] >= 0) & (feature[inner] < width)
    return bool(len(inner) and np.all(in_tree & in_row))


def _sound_tree(tree: Any, width: float) -> bool:
    if not 0 < tree.node_count <= tree.capacity:
        return False
    left, right = tree.children_left, tree.children_right
    return _sound(left != -1, left, right, tree.feature, min(width, tree.n_features))


def _sound_predictor(predictor: Any, width: float) -> bool:
    nodes = predictor.nodes
    inner = nodes["is_leaf"] == 0
    bitsets = nodes["bitset_idx"][inner & (nodes["is_categorical"] != 0)]
    return _sound(inner, nodes["left"], nodes["right"], nodes["feature_idx"], width) and all(
        table.shape[1:] == (_BITSET_WORDS,) and np.all(bitsets < len(table))
        for table in (predictor.raw_left_cat_bitsets, predictor.binned_left_cat_bitsets)
    )


_CHECKS = {"Tree": _sound_tree, "TreePredictor": _sound_predictor}
