"""Moved to `bpd_models.targets`."""

from typing import Any

from bpd_models.targets import Target, label_bounds, label_noise

__all__ = ["describe_target", "label_bounds", "label_noise", "resolve_target"]


def resolve_target(
    target: Any, train_prior: Any, labels: Any, bounds: Any = None, label_scale: str = "linear"
) -> Any:
    return Target.of(train_prior, labels, bounds=bounds, label_scale=label_scale).resolve(target)


def describe_target(
    target: Any, labels: Any, bounds: Any = None, label_scale: str = "linear"
) -> dict[str, str]:
    return Target.of(None, labels, bounds=bounds, label_scale=label_scale).describe(target)
