"""Point order: a canonical one that hides the caller's."""

import torch
from torch import Tensor

from pcrobust._core.clouds import Clouds


def canonical_order(points: Tensor, valid: Tensor | None = None) -> Tensor:
    """Indices (...,N) that sort points by x, then y, then z. Shuffling, shifting and rescaling do not change it.

    Padding, which is not `valid`, comes last.
    """
    x, y, z = points.detach()[..., :3].unbind(-1)
    return refine(refine(z.argsort(dim=-1), y), x if valid is None else torch.where(valid, x, torch.inf))


def refine(order: Tensor, keys: Tensor) -> Tensor:
    """Sort by ascending `keys`, and leave their ties in the given `order`."""
    keys = keys.gather(-1, order)  # ONNX has only the plain sort, which is stable there
    return order.gather(-1, keys.argsort(-1) if torch.compiler.is_compiling() else keys.argsort(dim=-1, stable=True))


def shuffled_order(clouds: Clouds, seed: int) -> Tensor:
    """A seeded random order (B,N) of the points themselves, whichever order they came in. Padding comes last."""
    draws = {size: torch.arange(clouds.size) for size in clouds.sizes}
    for size, draw in draws.items():
        draw[:size] = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
    places = torch.stack([draws[size] for size in clouds.sizes]).to(clouds.points.device)
    return canonical_order(clouds.points, None if clouds.lengths is None else clouds.valid).gather(1, places)


def distinct(clouds: Clouds) -> tuple[Clouds, Tensor]:
    """The distinct points in canonical order, with their `rows` in `clouds`, and the place (B,N) of each among them."""
    order = canonical_order(clouds.points)
    ordered = clouds.renumbered().take(order)
    is_new = torch.nn.functional.pad(ordered.xyz.diff(dim=1).ne(0).any(-1), (1, 0), value=True)
    return ordered.select(is_new), torch.empty_like(order).scatter(1, order, is_new.cumsum(1) - 1)


def ranks(order: Tensor) -> Tensor:
    """The place of each point in `order`."""
    places = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, places)
