"""Mapping over the tuples, lists, dicts and dataclasses that models take and return, subclasses included."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any


def map_nested(function: Callable[..., Any], *trees: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Apply `function` to the matching leaves of trees of one structure, and keep the first tree's types."""

    def inner(*branches: Any) -> Any:
        return map_nested(function, *branches, is_leaf=is_leaf)

    first = trees[0]
    if is_leaf and is_leaf(first):
        return function(*trees)
    if isinstance(first, MutableMapping):
        mapping = copy.copy(first)
        for key in list(first):
            mapping[key] = inner(*(tree[key] for tree in trees))
        return mapping
    if isinstance(first, tuple | list):
        items = [inner(*branches) for branches in zip(*trees)]
        return getattr(type(first), "_make", type(first))(items)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        record = copy.copy(first)
        for field in dataclasses.fields(first):
            object.__setattr__(record, field.name, inner(*(getattr(tree, field.name) for tree in trees)))
        return record
    return function(*trees)


def is_graph(value: Any) -> bool:
    """Whether it is a `Data` or `Batch` of PyTorch Geometric."""
    return hasattr(value, "to_dict") and hasattr(value, "pos") and not isinstance(value, Mapping)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_nested(leaves.append, tree)
    return leaves


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_nested(lambda _: next(remaining), tree)
