"""The classic filters that need no model: statistical outlier removal and random sampling."""

from typing import Any

import numpy as np
import torch

from pcrobust._core.checks import Points, as_batch, check_entries, check_int, check_real
from pcrobust._core.seeds import resolve_seed
from pcrobust.geometry.masks import keep_first
from pcrobust.geometry.neighbors import MAX_K, nearest
from pcrobust.geometry.ordering import shuffled_order


def sor_select(points: Points, *, k: int = 2, alpha: float = 1.1, squared: bool = True) -> Any:
    """The keep mask (B,N) of statistical outlier removal: keep dᵢ ≤ mean(d) + `alpha`·std(d).

    dᵢ is the mean squared distance to the `k` nearest other points, as in DUP-Net and IF-Defense. With
    `squared=False` it is the mean distance, as in PCL and Open3D.
    """
    batch = as_batch(points)
    k, alpha = min(check_int(k, "k", 1, MAX_K), batch.points.shape[1] - 1), check_real(alpha, "alpha")
    if k == 0:
        return batch.restore(torch.ones_like(batch.points[..., 0], dtype=torch.bool))
    check_entries(batch.points[..., 0].numel() * k, "lower k or split the batch")
    distances = nearest(batch.xyz, k).distances
    # NumPy on the CPU, where torch's calls and threads would cost half as much as the search.
    library: Any = np if distances.is_cpu else torch
    values = library.asarray(distances, dtype=library.float64)
    scores = library.einsum("bnk,bnk->bn", values, values) if squared else library.einsum("bnk->bn", values)
    mean = scores.mean(1)[:, None]
    limit = mean + alpha * (((scores - mean) ** 2).sum(1)[:, None] / (scores.shape[1] - 1)) ** 0.5
    return batch.restore(torch.as_tensor(scores <= limit * (1 + 1e-6)))  # an even cloud must not be split by rounding


def srs_select(points: Points, *, drop: float = 500 / 1024, seed: int | None = None) -> Any:
    """The keep mask (B,N) of simple random sampling, which drops the fraction `drop` of each cloud."""
    batch = as_batch(points)
    count = round(batch.points.shape[1] * (1 - check_real(drop, "drop", 0, 1)))
    return batch.restore(keep_first(shuffled_order(batch.points, resolve_seed(seed)), count))
