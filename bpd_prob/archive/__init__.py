"""Model files: a versioned zip archive of JSON and arrays, whose loading runs no code from it."""

from bpd_prob.archive.errors import ModelFileError
from bpd_prob.archive.files import load, save

__all__ = ["ModelFileError", "load", "save"]
