"""A call's arguments as a flat list of named values, and which of them are the points and their index."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core import calls
from pcrobust._core.calls import Arguments
from pcrobust._core.nested import is_graph, map_nested

XYZ_NAMES = ("pos", "coord", "xyz", "coords", "points", "point_cloud", "point_clouds", "pc", "pts")
INDEX_KINDS = {"batch": "batch", "offset": "offset", "o": "offset", "ptr": "ptr"}
_LABEL_WORDS = ("label", "seg", "part", "target", "ring", "cls", "categ")


class Leaf:
    """One value, under the name of its argument or key. The `slot` takes its place in later calls."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value, self.slot = name, value, value


class _Graph:
    def __init__(self, kind: type, values: dict[str, Any]) -> None:
        self.kind, self.values = kind, values


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def are_clouds(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(is_array(item) and item.ndim == 2 for item in value)


def is_whole(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return not value.is_floating_point() if isinstance(value, Tensor) else is_array(value) and value.dtype.kind != "f"


class Leaves(list[Leaf]):
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> None:
        names = [*names, *(f"argument {place}" for place in range(len(names), len(args)))]
        self.has_graph = False
        self._args = tuple(self._walk(value, name) for value, name in zip(args, names))
        self._kwargs = {name: self._walk(value, name) for name, value in kwargs.items()}

    def _walk(self, value: Any, name: str) -> Any:
        if is_graph(value):
            self.has_graph = True
            return _Graph(type(value), self._walk(value.to_dict(), name))
        if isinstance(value, Mapping):
            # In one order, whichever a data set and its loader have, and with labels last.
            keys = sorted(value, key=lambda key: (is_whole(value[key]), str(key)))
            walked = {key: self._walk(value[key], str(key)) for key in keys}
            return map_nested(lambda _, new: new, value, walked, is_leaf=lambda item: item is not value)
        if not self._is_one_value(value):
            return map_nested(lambda item: self._walk(item, name), value, is_leaf=lambda item: item is not value)
        self.append(Leaf(name, value))
        return self[-1]

    def _is_one_value(self, value: Any) -> bool:
        """A list of like things may hold one for each cloud, and the points may be a tuple of clouds."""
        if isinstance(value, list):
            kinds = {item.ndim if is_array(item) else type(item) for item in value}
            return len(kinds) < 2 and not any(is_graph(item) or isinstance(item, Mapping) for item in value)
        return (not self and are_clouds(value)) or not (isinstance(value, tuple) or dataclasses.is_dataclass(value))

    def template(self) -> Arguments:
        def slot(leaf: Leaf | _Graph) -> Any:
            return leaf.slot if isinstance(leaf, Leaf) else calls.graph(leaf.kind, map_nested(slot, leaf.values))

        return map_nested(slot, (self._args, self._kwargs))

    def points_and_index(self) -> tuple[Leaf, Leaf | None]:
        """The points, by name or else as the first cloud, and their index if they are packed."""
        if not self:
            raise TypeError("pass the points as the first argument")
        clouds = [leaf for leaf in self if (is_array(leaf.value) and leaf.value.ndim > 1) or are_clouds(leaf.value)]
        named = [leaf for name in XYZ_NAMES for leaf in clouds if leaf.name.lower() == name and _may_be_xyz(leaf.value)]
        points = (named or clouds or self)[0]
        if not is_array(points.value) or points.value.ndim != 2:
            return points, None
        count = len(points.value)
        indices = [leaf for leaf in self if index_kind(leaf, count)]
        index = min(indices, key=lambda leaf: (leaf.value is None, leaf.name not in INDEX_KINDS), default=None)
        if index and not named and index_kind(index, count) == "batch":  # (x, pos, batch)
            points = next((leaf for leaf in reversed(clouds) if np.shape(leaf.value) == (count, 3)), points)
        return points, index


def _may_be_xyz(value: Any) -> bool:
    shape = value.shape[-2:] if is_array(value) else value[0].shape if value else ()
    return any(3 <= size <= 9 for size in shape)


def index_kind(leaf: Leaf, count: int) -> str | None:
    """How a value tells `count` packed points apart, if it does."""
    value = leaf.value
    if value is None:
        return "batch" if leaf.name == "batch" else None
    if not (isinstance(value, Tensor) and value.ndim == 1 and value.dtype in (torch.int32, torch.int64) and len(value)):
        return None
    if leaf.name in INDEX_KINDS:
        return INDEX_KINDS[leaf.name]
    if leaf.name == "y" or any(word in leaf.name.lower() for word in _LABEL_WORDS) or (value.diff() < 0).any():
        return None
    return "batch" if len(value) == count and value[0] == 0 else "offset" if value[-1] == count else None


def packed_sizes(index: Tensor, kind: str, count: int) -> list[int]:
    if kind == "batch":
        sizes = index.bincount() if len(index) == count and index[0] >= 0 and (index.diff() >= 0).all() else index[:0]
    else:
        sizes = (index if kind == "ptr" else torch.nn.functional.pad(index, (1, 0))).diff()
    if int(sizes.sum()) != count or sizes.min() <= 0:
        raise ValueError(f"{kind} must divide the {count} points into clouds that follow each other, none empty")
    return sizes.tolist()
