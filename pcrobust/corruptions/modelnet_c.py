"""The seven corruptions of ModelNet-C (Ren et al. 2022), for (B,N,C) clouds in the unit sphere."""

import math

import torch
from torch import Tensor

from pcrobust._core.clouds import take
from pcrobust.corruptions.point_hashes import Draws, kept, scaled_count
from pcrobust.geometry.transforms import append, rotation, to_unit_sphere, transform, with_xyz

_MOST_CLUSTERS = 7


def scale(points: Tensor, severity: int, draws: Draws) -> Tensor:
    limit = 1.5 + 0.1 * severity
    return to_unit_sphere(transform(points, torch.diag_embed(draws.uniform(1 / limit, limit, 3))))


def jitter(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return with_xyz(points, torch.add(points[..., :3], draws.normal(3, each=True), alpha=0.01 * severity))


def rotate(points: Tensor, severity: int, draws: Draws) -> Tensor:
    limit = math.radians(6 * severity)
    return transform(points, rotation(draws.uniform(-limit, limit, 3).double()))


def dropout_global(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return kept(points, draws.subset(max(1, int(points.shape[1] * (0.875 - 0.125 * severity)))))


def _clusters(total: int, draws: Draws, most: int) -> Tensor:
    """Which of 1 to `most` clusters each of `total` points belongs to: (B,total)."""
    return draws.integers(1 + draws.integers(most, 1), total)


def dropout_local(points: Tensor, severity: int, draws: Draws) -> Tensor:
    members = _clusters(scaled_count(100 * severity, points), draws, _MOST_CLUSTERS)
    sizes = members.new_zeros(len(points), _MOST_CLUSTERS).scatter_add_(1, members, torch.ones_like(members))
    return kept(points, draws.holes(sizes))


def add_global(points: Tensor, severity: int, draws: Draws) -> Tensor:
    count = scaled_count(10 * severity, points)
    directions = torch.nn.functional.normalize(draws.normal(count, 3), dim=-1)
    return append(points, directions * draws.uniform(0, 1, count, 1) ** (1 / 3))


def add_local(points: Tensor, severity: int, draws: Draws) -> Tensor:
    count, most = scaled_count(100 * severity, points), min(_MOST_CLUSTERS, points.shape[1])
    members = _clusters(count, draws, most)
    centres = take(points[..., :3], draws.choose(most).gather(1, members))
    added = centres + take(draws.uniform(0.075, 0.125, most, 1), members) * draws.normal(count, 3)
    return append(points, added / added.square().sum(-1, keepdim=True).clamp(min=1))


CORRUPTIONS = {f.__name__: f for f in (scale, jitter, dropout_global, dropout_local, add_global, add_local, rotate)}
