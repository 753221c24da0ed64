"""How a posterior is computed, for any program.

Importing this package loads neither torch nor JAX: each engine imports its stack when it is run.
"""

from bpd_inference.conversion import to_datatree
from bpd_inference.diagnostics import ConvergenceWarning, Diagnostics
from bpd_inference.engine import Engine, resolve_engine
from bpd_inference.laplace import Laplace
from bpd_inference.layout import Init
from bpd_inference.map import MAP
from bpd_inference.nuts import NUTS
from bpd_inference.posterior import Posterior
from bpd_inference.prior import sample_prior
from bpd_inference.summary import summarise
from bpd_inference.svi import SVI

__all__ = [
    "MAP",
    "NUTS",
    "SVI",
    "ConvergenceWarning",
    "Diagnostics",
    "Engine",
    "Init",
    "Laplace",
    "Posterior",
    "resolve_engine",
    "sample_prior",
    "summarise",
    "to_datatree",
]
