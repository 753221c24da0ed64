"""Files in and out: from a table as its user saved it to `Bags` or a DataFrame, and back."""

from bpd_prob.io.files import atomic_write
from bpd_prob.io.reading import read_bags, read_frame, read_table
from bpd_prob.io.writing import write_table

__all__ = ["atomic_write", "read_bags", "read_frame", "read_table", "write_table"]
