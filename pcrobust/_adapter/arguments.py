"""What models take: the layout of the points, and further arguments.

Per-point arguments travel as extra channels of their cloud, so that removing, adding and turning points needs no
code of its own for them. They are split off again just before the model is called.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import Batch, as_batch, as_tensor
from pcrobust._core.nested import map_nested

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
    rows: Any


class Arguments:
    """The `(args, kwargs)` of one call, other than the points. What is not per-point or per-cloud is shared."""

    def __init__(self, channels: int | None = None, values: Any = None, per_cloud: bool = False) -> None:
        self.channels, self.per_cloud = channels, per_cloud
        self._values: Any = values or ((), {})

    @classmethod
    def pack(
        cls, clouds: Sequence[Tensor], channels_first: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["Arguments", list[Tensor]]:
        """Sort the arguments by kind, and append the per-point ones to the (N,C) clouds."""
        packed, arguments = list(clouds), cls(clouds[0].shape[1])

        def parts_of(value: Any) -> list[Any]:
            """Its part for each cloud. One cloud may come without B, and so may its per-point arguments."""
            batched = value.ndim > 0 if isinstance(value, Tensor | np.ndarray) else isinstance(value, list)
            if batched and len(value) == len(clouds):
                return list(value)
            return (
                [value]
                if batched and len(clouds) == 1 and _point_axis([value], clouds, channels_first) is not None
                else []
            )

        def sort(value: Any) -> Any:
            parts = parts_of(value)
            if (axis := _point_axis(parts, clouds, channels_first)) is None:
                arguments.per_cloud |= bool(parts)
                return _PerCloud(value) if parts else value
            parts, start = [torch.as_tensor(part).movedim(axis, 0) for part in parts], packed[0].shape[1]
            packed[:] = [
                torch.cat([cloud, _as_channels(part).to(cloud.device)], 1) for cloud, part in zip(packed, parts)
            ]
            return _PerPoint(slice(start, packed[0].shape[1]), axis, parts[0].shape[1:], parts[0].new_empty(0))

        arguments._values = map_nested(sort, (tuple(args), dict(kwargs)), is_leaf=lambda value: bool(parts_of(value)))
        return arguments, packed

    def _mapped(self, function: Callable[[Any], Any]) -> Any:
        return map_nested(function, self._values, is_leaf=lambda value: isinstance(value, _PerPoint | _PerCloud))

    def all_shared(self) -> "Arguments":
        """For arguments that only looked per-cloud, because their length happens to be B."""
        return Arguments(
            self.channels, self._mapped(lambda value: value.rows if isinstance(value, _PerCloud) else value)
        )

    def outside_inference_mode(self) -> "Arguments":
        """With copies of the tensors that autograd would refuse."""
        usable = self._mapped(
            lambda value: value.clone() if isinstance(value, Tensor) and value.is_inference() else value
        )
        return Arguments(self.channels, usable, self.per_cloud)

    def unpack(self, points: Tensor, owners: Sequence[int]) -> tuple[Tensor, Sequence[Any], dict[str, Any]]:
        """The points, args and kwargs for a batch of views of the clouds numbered `owners`."""

        def restore(value: Any) -> Any:
            if isinstance(value, _PerPoint):
                part = points[..., value.columns].reshape(*points.shape[:2], *value.rest)
                return part.movedim(1, value.axis + 1).to(value.like).contiguous()
            if isinstance(value, _PerCloud):
                return (
                    [value.rows[owner] for owner in owners]
                    if isinstance(value.rows, list)
                    else value.rows[list(owners)]
                )
            return value

        args, kwargs = self._mapped(restore)
        return points[..., : self.channels], args, kwargs


def _as_channels(part: Tensor) -> Tensor:
    flat = part.reshape(len(part), -1)
    if flat.is_floating_point():
        return flat
    if flat.dtype in (torch.int32, torch.int64) and flat.shape[1] > 3 and len(flat) // 2 <= flat.max() < len(flat):
        raise ValueError(
            f"an argument of shape {tuple(part.shape)} a cloud looks like neighbour indices, which would be wrong once "
            "points are removed; compute them inside forward=lambda model, points: ..."
        )
    return flat.double()  # which holds labels exactly


def _point_axis(parts: Sequence[Any], clouds: Sequence[Tensor], channels_first: bool) -> int | None:
    if not parts or not all(isinstance(part, Tensor | np.ndarray) and part.ndim == parts[0].ndim for part in parts):
        return None
    axes = [a for a in range(parts[0].ndim) if all(part.shape[a] == len(cloud) for part, cloud in zip(parts, clouds))]
    return axes[-1 if channels_first else 0] if axes else None
