"""How a posterior is computed, for any program.

Importing this package loads neither torch nor JAX: each engine imports its stack when it is run.
"""

from bpd_inference.diagnostics import ConvergenceWarning, Diagnostics
from bpd_inference.engine import Advance, Engine, Init, progress
from bpd_inference.laplace import MAP, Laplace
from bpd_inference.nuts import NUTS
from bpd_inference.posterior import Posterior, summarise, to_datatree
from bpd_inference.prior import log_prior, sample_prior
from bpd_inference.svi import SVI

__all__ = [
    "MAP",
    "NUTS",
    "SVI",
    "Advance",
    "ConvergenceWarning",
    "Diagnostics",
    "Engine",
    "Init",
    "Laplace",
    "Posterior",
    "log_prior",
    "progress",
    "resolve_engine",
    "sample_prior",
    "summarise",
    "to_datatree",
]

_ENGINES: dict[str, Engine] = {engine.name: engine for engine in (MAP(), Laplace(), SVI(), NUTS())}


def resolve_engine(inference: str | Engine) -> Engine:
    """The engine that an `inference=` argument stands for.

    >>> resolve_engine("nuts").chains
    4
    """
    if isinstance(inference, str) and inference.lower() in _ENGINES:
        return _ENGINES[inference.lower()]
    if isinstance(inference, Engine) and not isinstance(inference, type):
        return inference
    names = ", ".join(repr(name) for name in _ENGINES)
    raise ValueError(
        f"inference must be one of {names} or a configured engine such "
        f"as NUTS(draws=2000), not {inference!r}"
    )
