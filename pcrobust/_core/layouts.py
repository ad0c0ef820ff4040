"""Telling (B,N,C) from (B,C,N)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pcrobust._core.checks import Batch, as_batch, as_tensor

_PLAUSIBLE_CHANNELS = range(3, 10)


def is_channels_first(shape: Sequence[int], channels_first: bool | None = None, name: str = "points") -> bool:
    """Read the layout from the shape: the shorter of the last two axes holds the channels."""
    if channels_first is not None or len(shape) < 2:
        return bool(channels_first)
    first, last = shape[-2:]
    if first in _PLAUSIBLE_CHANNELS and last in _PLAUSIBLE_CHANNELS:
        raise ValueError(
            f"the layout of {name} with shape {tuple(shape)} is ambiguous; pass channels_first=True or False"
        )
    return first in _PLAUSIBLE_CHANNELS or 3 <= first < last


def channels_last(points: Any, channels_first: bool | None = None, name: str = "points") -> tuple[Batch, bool]:
    """Check points that come in a model's layout, and say which that was."""
    tensor = as_tensor(points, name)
    first = tensor.ndim in (2, 3) and is_channels_first(tensor.shape, channels_first, name)
    return as_batch(tensor.mT if first else tensor, name)._replace(numpy=not isinstance(points, Tensor)), first
