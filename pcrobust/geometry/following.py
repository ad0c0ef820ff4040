"""Keeping track of points through functions that only see a tensor, and back to the caller's rows."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pcrobust._core.checks import as_batch, as_tensor
from pcrobust._core.clouds import Clouds, take
from pcrobust.geometry.neighbors import nearest


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


def columns_for(function: Any, clouds: Clouds) -> Tensor:
    """A copy of the points. Our own functions carry and turn the fields too, and a user's never sees them."""
    function = function.func if isinstance(function, functools.partial) else function
    is_ours = str(getattr(function, "__module__", "")).startswith("pcrobust.")
    return (clouds.points if is_ours else clouds.own).clone()


def apply(function: Callable[[Tensor], Any], clouds: Clouds, name: str, needs_rows: bool = False) -> Clouds:
    """Call a function on batches of equal clouds. It returns keep masks or points, as a batch or a list."""
    parts = []
    for positions, group in clouds.groups():
        given = columns_for(function, group)
        result = function(given)
        results = result if isinstance(result, list | tuple) else as_tensor(result, f"the result of {name}")
        if getattr(results, "ndim", 2) < 2 or len(results) != len(group):
            found = tuple(results.shape) if isinstance(results, Tensor) else f"a list of {len(results)}"
            raise ValueError(
                f"{name} got points of shape {tuple(given.shape)}, and must return a boolean (B, N) mask or (B, M, C) "
                f"points, not {found}"
            )
        has_fields = given.shape[2] > group.channels
        if isinstance(results, Tensor):
            parts.append((positions, follow(group, results, has_fields, name, needs_rows)))
        for place, one in enumerate([] if isinstance(results, Tensor) else results):
            one = as_tensor(one, f"the result of {name}")[None]
            parts.append(([positions[place]], follow(group.subset([place]), one, has_fields, name, needs_rows)))
    return Clouds.join(parts)


def follow(clouds: Clouds, result: Tensor, has_fields: bool, name: str, needs_rows: bool = False) -> Clouds:
    """`clouds`, which have no padding, after a function has returned masks or new points for them.

    Points are known again by their coordinates. Where as many have moved, each row is still the same point.
    """
    result = result.to(clouds.points.device)
    if result.dtype == torch.bool and result.shape == clouds.rows.shape:
        return clouds.select(result)
    if result.ndim != 3 or result.dtype == torch.bool:
        raise ValueError(f"{name} must return a boolean (B, N) mask or (B, M, C) points, not {tuple(result.shape)}")
    new = as_batch(result, f"the result of {name}").points
    if not needs_rows and (has_fields or not clouds.fields):
        return clouds.with_points(new) if has_fields else replace(clouds.with_points(new), dtype=new.dtype)
    distances, sources = (part[..., 0] for part in nearest(clouds.xyz, 1, new[..., :3].to(clouds.xyz)))
    is_known = distances == 0
    if new.shape[1] == clouds.size:
        has_stayed = (new[..., :3] == clouds.points[..., :3]).all(-1)
        is_same_row = ~is_known.all(1, keepdim=True) | has_stayed
        sources = torch.where(is_same_row, torch.arange(clouds.size, device=new.device), sources)
        is_known = torch.ones_like(is_known)
    rows = torch.where(is_known, clouds.rows.gather(1, sources), -1)
    if has_fields:
        return replace(clouds, points=new, rows=rows)
    fields = take(clouds.points[..., clouds.channels :], sources)
    return replace(clouds, points=torch.cat([new, fields], -1) if clouds.fields else new, rows=rows, dtype=new.dtype)


def nearest_kept(original: Clouds, edited: Clouds) -> Tensor:
    """For each point of `original` (B,N), its place in `edited`, or that of its nearest point that is still there."""
    places = torch.arange(edited.size, device=edited.rows.device).expand_as(edited.rows)
    is_kept = edited.rows >= 0
    own = edited.rows.new_full((len(original), original.size + 1), edited.size)
    own = own.scatter_reduce(1, torch.where(is_kept, edited.rows, original.size), places, "amin")[:, :-1]
    origins = torch.where(is_kept[..., None], take(original.xyz, edited.rows.clamp(min=0)), edited.xyz)
    kept = replace(edited, points=origins, rows=places).select(is_kept)
    closest = kept.rows.gather(1, nearest(kept.points, 1, original.xyz, lengths=kept.lengths).indices[..., 0])
    return torch.where(own < edited.size, own, closest)
