"""Moved to `bpd_models.priors.empirical`."""

from bpd_models.priors.empirical import log_batch_integral

__all__ = ["log_batch_integral"]
