"""Bags and tables: reading them, checking them and turning their columns into numbers."""

from bpd_prob.data.alignment import align_labels, as_table, table_labels
from bpd_prob.data.bags import Bags, as_bags
from bpd_prob.data.cells import is_numeric
from bpd_prob.data.chunks import Chunk, offsets_of
from bpd_prob.data.fingerprints import fingerprints
from bpd_prob.data.hashing import hash_rows, scramble
from bpd_prob.data.kinds import NUMERIC
from bpd_prob.data.names import Names, as_list, find_columns
from bpd_prob.data.notices import DataNotice, counted, listing, notify
from bpd_prob.data.reading import read_bags, read_frame, read_table
from bpd_prob.data.sampling import Subsample
from bpd_prob.data.schema import Schema
from bpd_prob.data.standardiser import Standardiser
from bpd_prob.data.writing import write_table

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
    "as_bags",
    "as_list",
    "as_table",
    "counted",
    "find_columns",
    "fingerprints",
    "hash_rows",
    "is_numeric",
    "listing",
    "notify",
    "offsets_of",
    "read_bags",
    "read_frame",
    "read_table",
    "scramble",
    "table_labels",
    "write_table",
]
