"""A `Call` is a model's arguments, with a `Slot` wherever something depends on the clouds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pcrobust._core.clouds import Clouds
from pcrobust._core.nested import map_nested

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Slot:
    def __init__(self, fill: Callable[[Clouds], Any]) -> None:
        self.fill = fill


def per_point(values: Callable[[Clouds], Tensor], axis: int | None) -> Slot:
    """With the points on `axis` of a batch, or with `None` packed into the first. A copy, for models write to it."""

    def fill(clouds: Clouds) -> Tensor:
        placed = clouds.packed(values(clouds)) if axis is None else values(clouds).movedim(1, axis)
        return placed.clone(memory_format=torch.contiguous_format)

    return Slot(fill)


def named(name: str) -> Callable[[Clouds], Any]:
    return lambda clouds: clouds.get(name)


def own(clouds: Clouds) -> Tensor:
    return clouds.own


def index(kind: str, dtype: torch.dtype = torch.long) -> Slot:
    """What tells packed clouds apart: each point's cloud (`batch`), their ends (`offset`) or their bounds (`ptr`)."""

    def fill(clouds: Clouds) -> Tensor:
        if kind == "batch":
            return torch.repeat_interleave(clouds.counts, output_size=sum(clouds.sizes)).to(dtype)
        return torch.nn.functional.pad(clouds.counts.cumsum(0), (int(kind == "ptr"), 0)).to(dtype)

    return Slot(fill)


def graph(kind: Any, values: dict[str, Any]) -> Slot:
    """PyTorch Geometric's `Data` or `Batch`."""
    return Slot(lambda clouds: kind().update(_filled(values, clouds)))


def _filled(template: Any, clouds: Clouds) -> Any:
    return map_nested(lambda value: value.fill(clouds) if isinstance(value, Slot) else value, template)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_packed: bool = False  # whether all points are in one row, so that clouds may differ in size
    channels_first: bool = False
    is_alone: bool = False  # whether it has no way to tell packed clouds apart

    def arguments(self, clouds: Clouds) -> Arguments:
        return _filled((self.args, self.kwargs), clouds)


@functools.cache
def dense(channels_first: bool = False) -> Call:
    return Call((per_point(own, 2 if channels_first else 1),), channels_first=channels_first)
