"""One cloud's neighbours and local planes, computed once and shared by all repairs."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import to_host
from pcrobust._core.clouds import Clouds
from pcrobust._core.threads import parallel_map
from pcrobust.geometry.neighbors import tree_search

Result = TypeVar("Result")

NEIGHBORS = 16
FEWEST_POINTS = 48  # fewer distinct points say nothing about a surface, so they are left alone


class Planes(NamedTuple):
    """Each is (n,3). `spreads` are the neighbourhood's standard deviations, the one along the normal first."""

    centres: np.ndarray
    normals: np.ndarray
    spreads: np.ndarray


def _lexical_order(xyz: np.ndarray) -> np.ndarray:
    """`np.lexsort` by x, y and z, which is several times slower than a plain sort, and so only gets the ties."""
    order = xyz[:, 0].argsort()
    same = np.diff(xyz[order, 0]) == 0
    tied = np.append(same, False) | np.append(False, same)
    rows = np.sort(order[tied])
    order[tied] = rows[np.lexsort(xyz[rows].T[::-1])]
    return order


def once_a_surface(function: Callable[["Surface"], Result]) -> Callable[["Surface"], Result]:
    """For findings that several steps need. Python 3.11's `cached_property` would make all threads take turns."""

    @wraps(function)
    def remembered(surface: "Surface") -> Result:
        if function not in surface.findings:
            surface.findings[function] = function(surface)
        return surface.findings[function]

    return remembered


class Surface:
    """The n distinct points of a cloud, in canonical order, so that neither order nor repeats can sway a result.

    `values[surface.inverse]` carries per-point values back to the cloud, and `cloud[surface.rows]` is `xyz`.
    """

    def __init__(self, cloud: Tensor | np.ndarray) -> None:
        xyz = (to_host(cloud) if isinstance(cloud, Tensor) else cloud)[:, :3].astype(np.float64)
        order = _lexical_order(xyz)
        xyz = xyz.take(order, 0)
        fresh = np.concatenate([[True], (xyz[1:] != xyz[:-1]).any(1)])
        self.xyz, self.rows, self.inverse = xyz.compress(fresh, 0), order[fresh], np.empty_like(order)
        self.inverse[order] = fresh.cumsum() - 1
        self.usable = len(self.xyz) >= FEWEST_POINTS
        self.findings: dict[Callable[..., Any], Any] = {}

    def __len__(self) -> int:
        return len(self.xyz)

    @property
    @once_a_surface
    def _search(self) -> tuple[np.ndarray, np.ndarray]:
        return tree_search(self.xyz[None], min(NEIGHBORS, len(self) - 1))

    @property
    def distances(self) -> np.ndarray:
        return self._search[0][0]

    @property
    def neighbors(self) -> np.ndarray:
        return self._search[1][0]

    @property
    @once_a_surface
    def spacings(self) -> np.ndarray:
        """Each point's mean distance to its 8 nearest."""
        return self.distances[:, :8].mean(1)

    @property
    @once_a_surface
    def spacing(self) -> float:
        return float(np.median(self.spacings))

    def planes_of(self, k: int) -> Planes:
        from pcrobust.geometry._surface_kernels import fit_planes

        return Planes(*fit_planes(self.xyz, self.neighbors, k))

    @property
    @once_a_surface
    def planes(self) -> Planes:
        return self.planes_of(NEIGHBORS)

    @property
    @once_a_surface
    def small_planes(self) -> Planes:
        return self.planes_of(6)

    @property
    @once_a_surface
    def thickness(self) -> np.ndarray:
        """0 on a plane or a line, and near 1 inside a blob."""
        return self.planes.spreads[:, 0] / self.planes.spreads[:, 2]

    @property
    @once_a_surface
    def gaps(self) -> np.ndarray:
        """How far each point is from the best small plane near it, in spacings."""
        from pcrobust.geometry._surface_kernels import plane_gaps

        return plane_gaps(self.xyz, self.neighbors, *self.small_planes) / self.spacing

    def smooth(self, values: np.ndarray) -> np.ndarray:
        return values[self.neighbors].mean(1)


def map_surfaces(function: Callable[[Surface], Result], clouds: Clouds) -> list[Result]:
    arrays = [cloud[:size] for cloud, size in zip(to_host(clouds.xyz), clouds.sizes)]
    return parallel_map(lambda cloud: function(Surface(cloud)), arrays, sum(clouds.sizes))


def padded_like(values: list[np.ndarray], clouds: Clouds) -> Tensor:
    """Each cloud's per-point `values` as one batch."""
    rows = [own[np.arange(clouds.size) % len(own)] for own in values]
    return torch.from_numpy(np.stack(rows)).to(clouds.points.device)


def select(function: Callable[[Surface], np.ndarray], clouds: Clouds) -> Tensor:
    """Turn a function that marks a surface's unwanted points into keep masks (B,N)."""
    return padded_like(map_surfaces(lambda surface: ~function(surface)[surface.inverse], clouds), clouds)


def components(neighbors: np.ndarray, k: int, among: np.ndarray | None = None) -> np.ndarray:
    """Each point's connected component (n,), over its first `k` neighbours. Points not `among` are alone."""
    from pcrobust.geometry._graph_kernels import label_components

    return label_components(neighbors, k, np.ones(len(neighbors), bool) if among is None else among)
