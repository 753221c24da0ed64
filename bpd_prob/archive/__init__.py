"""Model files: a versioned zip archive of JSON and arrays, whose loading runs no code from it."""

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.files import load, read, save
from bpd_prob.archive.saved import SavedModel

__all__ = ["ModelFileError", "SavedModel", "load", "read", "save"]
