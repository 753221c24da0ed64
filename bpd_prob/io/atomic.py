from bpd_prob.io.files import atomic_write

__all__ = ["atomic_write"]
