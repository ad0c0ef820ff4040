"""Random numbers that belong to the points themselves.

Each is a hash of the seed and of coordinates. So a seeded corruption does not depend on the order of a cloud's
points or on its batch mates, and yet differs from cloud to cloud.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pcrobust._checks import to_host
from pcrobust._random import resolve_seed


class Draws:
    """For one (B,N,3) batch on the CPU. With `each`, a draw is (B,N,...); otherwise it is (B,...)."""

    def __init__(self, xyz: Tensor, seed: int | None) -> None:
        from pcrobust import _draw_kernels

        self._kernels, self._xyz, self._used = _draw_kernels, np.ascontiguousarray(to_host(xyz)), 0
        salts = np.full(len(xyz), resolve_seed(seed), np.uint64)
        if seed is None:  # copies of one cloud then differ too
            salts += np.arange(len(xyz), dtype=np.uint64)
        self._clouds, self._points = _draw_kernels.hash_points(self._xyz, salts)

    def _next(self, shape: tuple[int, ...], each: bool) -> np.ndarray:
        keys, count = self._points if each else self._clouds[:, 0], math.prod(shape)
        values = self._kernels.uniforms(keys.ravel(), self._used, count)
        self._used += count
        return values.T.reshape(*keys.shape, *shape)

    def uniform(self, low: float, high: float, *shape: int, each: bool = False) -> Tensor:
        return torch.from_numpy(self._next(shape, each) * (high - low) + low)

    def signs(self, *shape: int, each: bool = False) -> Tensor:
        return torch.where(self.uniform(0, 1, *shape, each=each) < 0.5, -1.0, 1.0)

    def normal(self, *shape: int, each: bool = False) -> Tensor:
        return self.uniform(-1, 1, *shape, each=each).erfinv_().mul_(math.sqrt(2))

    def integers(self, limits: Tensor | int, *shape: int) -> Tensor:
        return (self.uniform(0, 1, *shape).double() * limits).long()

    def lots(self) -> Tensor:
        """A number (B,N) for each point, of which no two distinct points share one in practice."""
        coarse, fine = np.moveaxis(self._next((2,), True), -1, 0)
        return torch.from_numpy(np.add(coarse, fine * np.float32(2.0**-23), dtype=np.float64))

    def choose(self, count: int) -> Tensor:
        """The indices (B,count) of distinct points."""
        return self.lots().topk(count).indices

    def subset(self, count: int) -> Tensor:
        """The mask (B,N) of `count` distinct points."""
        mask = np.zeros(self._points.shape, bool)
        np.put_along_axis(mask, np.argpartition(self.lots().numpy(), count - 1)[:, :count], True, 1)
        return torch.from_numpy(mask)

    def holes(self, sizes: Tensor, share: float = 1.0) -> Tensor:
        """The keep mask (B,N) after removing, for each of `sizes` (B,holes), that many points around a random one."""
        lots = np.stack([self.lots().numpy(), self.lots().numpy()])
        return torch.from_numpy(self._kernels.carve(self._xyz, lots, sizes.contiguous().numpy(), share))


def scaled_count(count: int, points: Tensor) -> int:
    """The benchmarks' counts are for 1,024 points, and grow or shrink with the cloud."""
    return max(1, round(count * points.shape[1] / 1024))


def kept(points: Tensor, keep: Tensor) -> Tensor:
    """For masks that keep equally many points of each cloud."""
    rows = torch.from_numpy(np.flatnonzero(keep.numpy()))
    return points.flatten(0, 1).index_select(0, rows).view(len(points), -1, points.shape[-1])
