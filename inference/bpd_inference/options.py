"""Checks on the options that engines are configured with."""

from numbers import Integral


def require_counts(engine: object, **minimums: int) -> None:
    """Refuse an engine unless each named option is a whole number of at least its minimum."""
    for option, minimum in minimums.items():
        value = getattr(engine, option)
        if not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(
                f"{type(engine).__name__}({option}={value!r}): {option} must be a whole number of "
                f"at least {minimum}"
            )
