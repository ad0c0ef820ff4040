"""Point order: a canonical one that hides the caller's, and gathering by index."""

import torch
from torch import Tensor


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Rows of `values` (B,N,C) at `indices` (B,...), as (B,...,C). Its backward pass beats fancy indexing."""
    batch, count, channels = values.shape
    offsets = torch.arange(batch, device=indices.device).view(-1, *[1] * (indices.ndim - 1)) * count
    return values.flatten(0, 1).index_select(0, (indices + offsets).flatten()).view(*indices.shape, channels)


def canonical_order(points: Tensor) -> Tensor:
    """Indices (...,N) that sort points by x, then y, then z. Shuffling, shifting and rescaling do not change it."""
    x, y, z = points.detach()[..., :3].unbind(-1)
    return refine(refine(z.argsort(dim=-1), y), x)


def refine(order: Tensor, keys: Tensor) -> Tensor:
    """Sort by ascending `keys`, and leave their ties in the given `order`."""
    return order.gather(-1, keys.gather(-1, order).argsort(dim=-1, stable=True))


def shuffled_order(points: Tensor, seed: int) -> Tensor:
    """A seeded random order of the points themselves, whichever order they came in."""
    draw = torch.randperm(points.shape[-2], generator=torch.Generator().manual_seed(seed))
    return canonical_order(points)[..., draw.to(points.device)]


def ranks(order: Tensor) -> Tensor:
    """The place of each point in `order`."""
    places = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, places)
