"""The former home of `bulk_ess`."""

from bpd_inference.diagnostics import bulk_ess

__all__ = ["bulk_ess"]
