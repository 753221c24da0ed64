"""Bags and tables: checking them, sampling them and turning their columns into numbers."""

from bpd_prob.data.bags import Bags, as_bags
from bpd_prob.data.cells import NUMERIC, as_pandas, is_numeric
from bpd_prob.data.examples import (
    align_labels,
    align_limits,
    as_table,
    by_example,
    coded_labels,
    fingerprints,
    label_levels,
    paired,
)
from bpd_prob.data.names import DataNotice, Names, as_list, counted, find_columns, listing, notify
from bpd_prob.data.sampling import Subsample, hash_rows, scramble
from bpd_prob.data.schema import Schema
from bpd_prob.data.standardiser import Standardiser
from bpd_prob.data.storage import Chunk, offsets_of

__all__ = [
    "NUMERIC",
    "Bags",
    "Chunk",
    "DataNotice",
    "Names",
    "Schema",
    "Standardiser",
    "Subsample",
    "align_labels",
    "align_limits",
    "as_bags",
    "as_list",
    "as_pandas",
    "as_table",
    "by_example",
    "coded_labels",
    "counted",
    "find_columns",
    "fingerprints",
    "hash_rows",
    "is_numeric",
    "label_levels",
    "listing",
    "notify",
    "offsets_of",
    "paired",
    "scramble",
]
