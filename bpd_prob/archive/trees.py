"""Checking restored decision trees, whose indices scikit-learn follows without bounds checks."""

import math
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from bpd_prob.archive.errors import ModelFileError

_TREE_MODULES = ("sklearn.tree", "sklearn.ensemble")
_BITSET_WORDS = 8


def check_trees(root: Any) -> None:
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
