"""The former home of `MAP`."""

from bpd_inference.laplace import MAP

__all__ = ["MAP"]
