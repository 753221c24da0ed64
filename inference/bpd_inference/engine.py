"""What every engine offers, and the names by which users ask for one."""

from typing import ClassVar, Protocol, runtime_checkable

from bpd_inference.laplace import Laplace
from bpd_inference.layout import Init
from bpd_inference.map import MAP
from bpd_inference.nuts import NUTS
from bpd_inference.posterior import Posterior
from bpd_inference.svi import SVI
from bpd_models.backend import Data, Program


@runtime_checkable
class Engine(Protocol):
    """A configured algorithm that turns a program and its data into a posterior."""

    name: ClassVar[str]

    def fit(
        self, program: Program, data: Data, *, seed: int, device: str = "auto", init: Init = None
    ) -> Posterior:
        """Fit to NumPy `data`, warning with `ConvergenceWarning` on failure to converge.

        `init` gives starting values by site. The others start at zero in unconstrained space.
        """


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
    raise ValueError(
        f"inference must be one of {', '.join(map(repr, _ENGINES))} or a configured engine such "
        f"as NUTS(draws=2000), not {inference!r}"
    )
