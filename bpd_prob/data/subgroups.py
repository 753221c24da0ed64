"""Splitting each bag by the values of some of its columns."""

from functools import partial

import numpy as np
import pandas as pd

from bpd_prob.data.chunks import Piece
from bpd_prob.data.sources import Source


def split_source(source: Source, by: list) -> tuple[Source, pd.DataFrame]:
    """A source whose bags are the subgroups, and their sorted `parent` positions and values.

    A blank is a value like any other.
    """
    if "parent" in by:
        raise ValueError(
            "cannot split by a column named 'parent', which the result uses; rename it"
        )
    groups = None
    for part in source.map(partial(_distinct, by)):
        groups = pd.concat([groups, part]).drop_duplicates()
    assert groups is not None
    groups = groups.sort_values(["parent", *by], ignore_index=True)
    return source.transformed(partial(_regroup, groups, by), len(groups)), groups


def _membership(by: list, piece: Piece) -> pd.DataFrame:
    values = {name: np.asarray(piece.chunk.frame[name]) for name in by}
    return pd.DataFrame({"parent": piece.row_bags, **values})


def _distinct(by: list, piece: Piece) -> pd.DataFrame:
    return _membership(by, piece).drop_duplicates()


def _regroup(groups: pd.DataFrame, by: list, piece: Piece) -> Piece:
    rows = pd.MultiIndex.from_frame(_membership(by, piece))
    subgroup = pd.MultiIndex.from_frame(groups).get_indexer(rows)
    return Piece.grouping(piece.chunk.frame, subgroup, piece.chunk.weights)
