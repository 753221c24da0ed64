"""Bags and tables: reading them, checking them and turning their columns into numbers."""

from bpd_prob.data.alignment import align_labels, as_table, table_labels
from bpd_prob.data.bags import Bags, as_bags
from bpd_prob.data.chunks import Chunk
from bpd_prob.data.notices import DataNotice
from bpd_prob.data.reading import read_bags, read_frame, read_table
from bpd_prob.data.sampling import Subsample
from bpd_prob.data.schema import Schema
from bpd_prob.data.standardiser import Standardiser
from bpd_prob.data.writing import write_table

__all__ = [
    "Bags",
    "Chunk",
    "DataNotice",
    "Schema",
    "Standardiser",
    "Subsample",
    "align_labels",
    "as_bags",
    "as_table",
    "read_bags",
    "read_frame",
    "read_table",
    "table_labels",
    "write_table",
]
