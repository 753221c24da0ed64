"""The old home of `atomic_write`."""

from bpd_prob.io.files import atomic_write  # noqa: F401
