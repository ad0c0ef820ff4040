"""Cutting a cloud into overlapping segments around farthest-point centres (purification paper, eqs. 5 to 10)."""

import functools
from typing import Any

import numpy as np
import torch

from pcrobust._core.checks import Batch, Points, as_batch, check_entries, check_int, check_real, to_host
from pcrobust._core.threads import parallel_map
from pcrobust.geometry.neighbors import MAX_K, spatial_order, tree_search
from pcrobust.geometry.sampling import farthest

SCALE = 10.0
THRESHOLD = 0.1


@functools.lru_cache
def _coefficients(scale: float) -> np.ndarray:
    """The Chebyshev series of g(sλ) = sλ·exp(−sλ) on [0, 2], cut where its terms fall below 1e-4."""
    hat: Any = lambda value: scale * value * np.exp(-scale * value)  # noqa: E731
    return np.polynomial.Chebyshev.interpolate(hat, 200, (0, 2)).trim(1e-4).coef


def wavelets(neighbors: np.ndarray, centres: np.ndarray, scale: float) -> np.ndarray:
    from pcrobust.geometry._graph_kernels import IMPULSES, chebyshev, symmetric_graph

    graph = symmetric_graph(neighbors)
    parts = [
        chebyshev(*graph, centres[at : at + IMPULSES], _coefficients(scale)) for at in range(0, len(centres), IMPULSES)
    ]
    return (parts[0] if len(parts) == 1 else np.hstack(parts))[:, : len(centres)].T


def wavelet_members(
    xyz: np.ndarray, neighbors: np.ndarray, centres: np.ndarray, scale: float, threshold: float, cover: bool
) -> np.ndarray:
    values, segments = wavelets(neighbors, centres, scale), np.arange(len(centres))
    members = values > threshold * values[segments, centres][:, None]
    members[segments, centres] = True
    if cover and len(left := np.flatnonzero(~members.any(0))):
        members[tree_search(xyz[None, centres], 1, xyz[None, left]).indices[0, :, 0], left] = True
    return members


def _radius(xyz: np.ndarray) -> float:
    return float(np.linalg.norm(xyz - xyz.mean(0), axis=1).max())


def ball_members(xyz: np.ndarray, centres: np.ndarray, radius: float = 0.25) -> np.ndarray:
    limit = radius * _radius(xyz)
    return np.stack([np.linalg.norm(xyz - xyz[centre], axis=1) <= limit for centre in centres])


def voxel_members(xyz: np.ndarray, centres: np.ndarray, side: float = 0.4) -> np.ndarray:
    cells = (xyz - xyz.min(0)) // (side * _radius(xyz) or 1)
    return np.stack([(cells == cells[centre]).all(1) for centre in centres])


def pick_centres(xyz: np.ndarray, count: int) -> np.ndarray:
    """A cloud with too few points uses them in turn."""
    return np.resize(farthest(torch.from_numpy(xyz)[None], min(count, len(xyz)))[0].numpy(), count)


def _map(function: Any, batch: Batch, centres: int) -> Any:
    check_entries(check_int(centres, "centres", 1, 4096) * batch.points[..., 0].numel(), "use fewer centres or clouds")

    def segments(cloud: np.ndarray) -> np.ndarray:
        xyz = cloud[order := spatial_order(cloud)].astype(np.float64)
        return function(xyz, pick_centres(xyz, centres)).T.take(order.argsort(), 0)

    results = parallel_map(segments, list(to_host(batch.xyz)), batch.points[..., 0].numel())
    return batch.restore(torch.from_numpy(np.stack(results).swapaxes(1, 2).copy()).to(batch.points.device))


def _neighbors(xyz: np.ndarray, k: int) -> np.ndarray:
    """A lone point is its own neighbour."""
    return tree_search(xyz[None], min(k, len(xyz) - 1)).indices[0] if len(xyz) > 1 else np.zeros((1, 1), np.int64)


def graph_wavelets(points: Points, *, centres: int = 32, k: int = 20, scale: float = SCALE) -> Any:
    """Mexican-hat wavelets ψ = U g(sΛ) Uᵀ δ, (B,centres,N), with g(x) = x·exp(−x) as in PyGSP.

    They are found by sparse Chebyshev filtering, to about 1e-4, in the order of `farthest_point_sample`.
    """
    batch, k, scale = as_batch(points), check_int(k, "k", 1, MAX_K), check_real(scale, "scale", 0.01, 1000)
    return _map(lambda xyz, seeds: wavelets(_neighbors(xyz, k), seeds, scale), batch, centres)


def graph_wavelet_segments(
    points: Points,
    *,
    centres: int = 32,
    k: int = 20,
    scale: float = SCALE,
    threshold: float = THRESHOLD,
    cover: bool = True,
) -> Any:
    """Membership (B,centres,N): the points where a centre's wavelet exceeds `threshold` times its peak.

    A segment follows the surface, and does not jump a gap. With `cover`, a point that is in none joins its nearest
    centre's: a wavelet sums to about zero over a detached part, so it cannot cover one alone.
    """
    batch, k, scale = as_batch(points), check_int(k, "k", 1, MAX_K), check_real(scale, "scale", 0.01, 1000)
    threshold = check_real(threshold, "threshold", 0, 1)
    return _map(lambda xyz, at: wavelet_members(xyz, _neighbors(xyz, k), at, scale, threshold, cover), batch, centres)


def ball_segments(points: Points, *, centres: int = 32, radius: float = 0.25) -> Any:
    """Membership (B,centres,N) of balls, whose `radius` is a fraction of the cloud's."""
    return _map(functools.partial(ball_members, radius=check_real(radius, "radius")), as_batch(points), centres)


def voxel_segments(points: Points, *, centres: int = 32, side: float = 0.4) -> Any:
    """Membership (B,centres,N) of the grid cell around each centre. Its `side` is a fraction of the cloud's radius."""
    return _map(functools.partial(voxel_members, side=check_real(side, "side", 1e-6)), as_batch(points), centres)
