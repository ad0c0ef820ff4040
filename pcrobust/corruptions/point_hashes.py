"""Random numbers that belong to the points themselves.

Each is a hash of the seed and of coordinates. So a seeded corruption does not depend on the order of a cloud's
points or on its batch mates, and yet differs from cloud to cloud.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.seeds import resolve_seed
from pcrobust._core.threads import has_kernels
from pcrobust.corruptions import _hashes_in_torch


class Draws:
    """For one (B,N,C) batch, on its device. With `each`, a draw is (B,N,...); otherwise it is (B,...)."""

    def __init__(self, points: Tensor, seed: int | None) -> None:
        salts = np.array([resolve_seed(seed)] * len(points), np.uint64)
        if seed is None:  # copies of one cloud then differ too
            salts += np.arange(len(salts), dtype=np.uint64)
        self._used = 0
        self._given: Any = _given if has_kernels(points) else Tensor.detach
        if has_kernels(points):
            from pcrobust.corruptions import _hash_kernels

            self._hashes: Any = _hash_kernels
            self._xyz: Any = self._given(points[..., :3])
            self._taken: Any = torch.from_numpy
            self._clouds: Any = _hash_kernels.cloud_keys(self._xyz, salts)
        else:
            self._hashes, self._xyz, self._taken = _hashes_in_torch, points[..., :3].detach(), Tensor.detach
            self._clouds = _hashes_in_torch.cloud_keys(
                self._xyz, torch.from_numpy(salts.view(np.int64)).to(points.device)
            )

    @cached_property
    def _points(self) -> Any:
        return self._hashes.point_keys(self._xyz, self._clouds)

    def _advance(self, count: int) -> int:
        """The place in every stream of the next `count` numbers."""
        self._used += count
        return self._used - count

    def uniform(self, low: float, high: float, *shape: int, each: bool = False) -> Tensor:
        keys, count = self._points if each else self._clouds, math.prod(shape)
        values = self._hashes.uniforms(keys.ravel(), self._advance(count), count, float(low), float(high))
        return self._taken(values.reshape(*keys.shape, *shape))

    def signs(self, *shape: int, each: bool = False) -> Tensor:
        return torch.where(self.uniform(0, 1, *shape, each=each) < 0.5, -1.0, 1.0)

    def normal(self, *shape: int, each: bool = False) -> Tensor:
        return self.uniform(-1, 1, *shape, each=each).erfinv_().mul_(math.sqrt(2))

    def integers(self, limits: Tensor | int, *shape: int) -> Tensor:
        return (self.uniform(0, 1, *shape).double() * limits).long()

    def _lots(self) -> Any:
        return self._hashes.lots(self._points, self._advance(2))

    def lots(self) -> Tensor:
        """A number (B,N) for each point, of which no two distinct points share one in practice."""
        return self._taken(self._lots())

    def choose(self, count: int) -> Tensor:
        """The indices (B,count) of distinct points."""
        return self.lots().topk(count).indices

    def subset(self, count: int) -> Tensor:
        """The mask (B,N) of `count` distinct points."""
        return self._taken(self._hashes.lowest_of_each(self._lots(), count))

    def holes(self, sizes: Tensor, share: float = 1.0) -> Tensor:
        """The keep mask (B,N) after removing, for each of `sizes` (B,holes), that many points around a random one."""
        return self._taken(self._hashes.carve(self._xyz, self._lots(), self._lots(), self._given(sizes), share))


def _given(values: Tensor) -> np.ndarray:
    return np.ascontiguousarray(values.numpy(force=True))


def scaled_count(count: int, points: Tensor) -> int:
    """The benchmarks' counts are for 1,024 points, and grow or shrink with the cloud."""
    return max(1, round(count * points.shape[1] / 1024))


def kept(points: Tensor, keep: Tensor) -> Tensor:
    """For masks that keep equally many points of each cloud."""
    rows = torch.from_numpy(np.flatnonzero(keep.numpy())) if has_kernels(keep) else keep.flatten().nonzero()[:, 0]
    return points.flatten(0, 1).index_select(0, rows).view(len(points), -1, points.shape[-1])
