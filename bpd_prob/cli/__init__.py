"""The `bpd` command.

So that `--help` is quick, its modules import numerical libraries only inside their functions.
"""

from bpd_prob.cli.app import main

__all__ = ["main"]
