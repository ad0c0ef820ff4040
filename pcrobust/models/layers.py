"""Building blocks of the reference models. Everything is channels-last."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pcrobust._core.checks import check_finite, to_host
from pcrobust._core.clouds import take
from pcrobust._core.threads import has_kernels
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.sampling import farthest, resize


class PointNorm(nn.BatchNorm1d):
    """Batch normalisation of the last axis."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(-1, input.shape[-1])).view(input.shape)


def mlp(*widths: int) -> nn.Sequential:
    """Linear, batch norm and ReLU for each pair of widths, shared by all points."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after, bias=False), PointNorm(after), nn.ReLU()]
    return nn.Sequential(*layers)


def head(features: int, hidden: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(mlp(features, hidden), nn.Dropout(0.3), nn.Linear(hidden, num_classes))


def max_pool(features: Tensor) -> Tensor:
    """The maximum over the rows of (...,M,channels). On the CPU, `amax` is several times slower to differentiate."""
    if not (has_kernels(features) and features.requires_grad):
        return features.amax(-2)
    maps = features.flatten(0, -3)[:, :, None].permute(0, 3, 1, 2)
    return nn.functional.adaptive_max_pool2d(maps, 1).view(*features.shape[:-2], features.shape[-1])


def coordinates(points: Tensor, at_least: int = 1) -> Tensor:
    """The xyz of a (B,N,C) batch, with points repeated if there are too few to group."""
    if points.ndim != 3 or not points.numel() or not 3 <= points.shape[-1] <= max(16, points.shape[1]):
        raise ValueError(
            f"points must have shape (B, N, C) with xyz first, and not be empty, got {tuple(points.shape)}"
        )
    if at_least > 1:  # a search for neighbours would hide NaN, where a plain layer passes it on
        check_finite(points[..., :3], "points")
    return resize(points[..., :3], max(at_least, points.shape[1]))


def group(xyz: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """`count` farthest-point centres (B,count,3), and the indices (B,count,size) of their nearest points."""
    centres = take(xyz, farthest(xyz, count))
    return centres, nearest(xyz, size, centres).indices


def feature_neighbors(features: Tensor, k: int) -> Tensor:
    """The indices (B,N,k) of the nearest rows in feature space, each row among its own."""
    clouds = max(1, (2**27 if features.is_cuda else 2**20) // features.shape[1] ** 2)  # at a time
    found = []
    with torch.autocast(features.device.type, enabled=False):
        for part in features.detach().float().split(clouds):
            ranking = torch.baddbmm(part.square().sum(-1)[:, None], part, part.mT, alpha=-2)
            if has_kernels(ranking):
                from pcrobust.models._kernels import lowest

                found.append(torch.from_numpy(lowest(ranking.flatten(0, 1).numpy(), k)).view(len(part), -1, k))
            else:
                found.append(ranking.topk(k, largest=False, sorted=False).indices)
    return torch.cat(found)


class _NeighborMax(torch.autograd.Function):
    """It never holds the k copies of the features that a gather would make."""

    @staticmethod
    def forward(context: Any, features: Tensor, neighbors: Tensor) -> Tensor:
        from pcrobust.models._kernels import strongest

        maxima, context.winners = map(torch.from_numpy, strongest(to_host(features), neighbors.numpy()))
        return maxima.to(features.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.zeros_like(gradient).scatter_add(1, context.winners.long(), gradient), None


def neighbor_max(features: Tensor, neighbors: Tensor) -> Tensor:
    """The maximum (B,N,C) over each point's neighbours (B,N,k)."""
    return _NeighborMax.apply(features, neighbors) if has_kernels(features) else max_pool(take(features, neighbors))


class EdgeConv(nn.Module):
    """max over neighbours j of A·x_j + B·x_i, which spans the same maps as an edge's (x_j − x_i, x_i).

    Both products come before the gather, so nothing is multiplied k times.
    """

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.edge, self.centre = nn.Linear(before, after, bias=False), nn.Linear(before, after, bias=False)
        self.edge_norm, self.norm = PointNorm(after), PointNorm(after)

    def forward(self, features: Tensor, neighbors: Tensor) -> Tensor:
        projected = self.edge(features)
        edges = self.edge_norm(neighbor_max(projected, neighbors) - projected)
        return nn.functional.leaky_relu(edges + self.norm(self.centre(features)), 0.2)


class EdgeEncoder(nn.Module):
    """Stacked EdgeConvs, concatenated and mixed to (B,N,`features`). With `dynamic`, each finds its own graph."""

    def __init__(self, widths: Sequence[int], features: int, k: int, dynamic: bool = True) -> None:
        super().__init__()
        self.k, self.dynamic = k, dynamic
        self.layers = nn.ModuleList(EdgeConv(before, after) for before, after in pairwise([3, *widths]))
        self.mix = mlp(sum(widths), features)

    def forward(self, points: Tensor) -> Tensor:
        features = coordinates(points, self.k)
        neighbors, outputs = nearest(features, self.k, features).indices, []
        for depth, layer in enumerate(self.layers):
            if depth and self.dynamic:
                neighbors = feature_neighbors(features, self.k)
            features = layer(features, neighbors)
            outputs.append(features)
        return self.mix(torch.cat(outputs, -1))
