"""What models take: the layout of the points, and further arguments.

Per-point arguments travel as extra channels of their cloud, so that removing, adding and turning points needs no
code of its own for them. They are split off again just before the model is called.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcrobust._checks import Batch, as_batch, as_tensor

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


def clouds_of(points: Any, channels_first: bool | None) -> tuple[list[Tensor], bool, bool]:
    """A batch, one cloud or a list as (N,C) clouds; whether they were channels-first; whether it was one cloud."""
    if not isinstance(points, list | tuple):
        batch, first = channels_last(points, channels_first)
        return list(batch.points), first, batch.single
    tensors = [as_tensor(cloud, f"points[{index}]") for index, cloud in enumerate(points)]
    if not tensors or any(cloud.ndim != 2 for cloud in tensors):
        raise ValueError(
            f"points must be a non-empty list of 2-d clouds, got shapes {[tuple(t.shape) for t in tensors]}"
        )
    first = is_channels_first(max(tensors, key=Tensor.numel).shape, channels_first)
    clouds = [channels_last(cloud, first, f"points[{index}]")[0].points[0] for index, cloud in enumerate(tensors)]
    if len({(cloud.shape[1], cloud.dtype, cloud.device) for cloud in clouds}) > 1:
        raise ValueError("the clouds in points must agree in channels, dtype and device")
    return clouds, first, False


class _PerPoint(NamedTuple):
    columns: slice
    axis: int  # of the points, in one cloud's part of the argument
    rest: tuple[int, ...]
    like: Tensor


class _PerCloud(NamedTuple):
    rows: Tensor


class Arguments:
    """The arguments of one call, other than the points."""

    def __init__(self, channels: int | None = None, values: Mapping[int | str, Any] | None = None) -> None:
        self.channels = channels
        self._values = values or {}

    @classmethod
    def pack(
        cls,
        clouds: Sequence[Tensor],
        channels_first: bool,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        single: bool,
    ) -> tuple["Arguments", list[Tensor]]:
        """Sort the arguments by kind, and append the per-point ones to the (N,C) clouds."""
        channels, values = clouds[0].shape[1], {}
        for key, value in (*enumerate(args), *kwargs.items()):
            if single and isinstance(value, Tensor) and value.shape[:1] != (1,):
                value = value[None]
            batched = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
            parts = list(value) if batched and len(value) == len(clouds) else []
            axis = _point_axis(parts, clouds, channels_first)
            if axis is not None:
                # float64 holds indices and labels exactly.
                parts = [part.movedim(axis, 0) for part in parts]
                flat = [part.reshape(len(part), -1).to(clouds[0].device) for part in parts]
                flat = [part if part.is_floating_point() else part.double() for part in flat]
                start = clouds[0].shape[1]
                clouds = [torch.cat(pair, 1) for pair in zip(clouds, flat)]
                value = _PerPoint(slice(start, clouds[0].shape[1]), axis, parts[0].shape[1:], parts[0].new_empty(0))
            elif parts and isinstance(value, Tensor):
                value = _PerCloud(value)
            values[key] = value
        return cls(channels, values), list(clouds)

    def outside_inference_mode(self) -> "Arguments":
        """With copies of the tensors that autograd would refuse."""

        def usable(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        return Arguments(self.channels, {key: usable(value) for key, value in self._values.items()})

    def unpack(self, points: Tensor, owners: Sequence[int]) -> tuple[Tensor, list[Any], dict[str, Any]]:
        """The points, args and kwargs for a batch of views of the clouds numbered `owners`."""
        args, kwargs = [], {}
        for key, value in self._values.items():
            if isinstance(value, _PerPoint):
                part = points[..., value.columns].reshape(*points.shape[:2], *value.rest)
                value = part.movedim(1, value.axis + 1).to(value.like).contiguous()
            elif isinstance(value, _PerCloud):
                value = value.rows[list(owners)]
            if isinstance(key, str):
                kwargs[key] = value
            else:
                args.append(value)
        return points[..., : self.channels], args, kwargs


def _point_axis(parts: Sequence[Any], clouds: Sequence[Tensor], channels_first: bool) -> int | None:
    if not parts or not all(isinstance(part, Tensor) and part.ndim == parts[0].ndim for part in parts):
        return None
    axes = [a for a in range(parts[0].ndim) if all(part.shape[a] == len(cloud) for part, cloud in zip(parts, clouds))]
    return axes[-1 if channels_first else 0] if axes else None
