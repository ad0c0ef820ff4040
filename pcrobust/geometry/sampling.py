"""Farthest-point sampling, and bringing a cloud to an exact size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import Points, as_batch, check_int, to_host, widen
from pcrobust._core.threads import parallel_map
from pcrobust.geometry.ordering import canonical_order, shuffled_order, take


def farthest_point_sample(points: Points, count: int) -> Any:
    """Pick `count` distinct indices (B,count), each the farthest point from those before it.

    The start is the point farthest from the centroid, and ties go to the lowest coordinates, so the order of the input
    does not matter.

    >>> farthest_point_sample(torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]), 2).tolist()
    [2, 0]
    """
    batch = as_batch(points)
    count = check_int(count, "count", 1, batch.points.shape[1], "the number of points")
    return batch.restore(farthest(batch.xyz, count))


def farthest(xyz: Tensor, count: int) -> Tensor:
    """`farthest_point_sample` for a batch that is already checked."""
    if xyz.device.type != "cpu":
        return _farthest_on_device(widen(xyz.detach()), count)
    from pcrobust.geometry import _sampling_kernels

    clouds, chosen = np.ascontiguousarray(to_host(xyz)), np.empty((len(xyz), count), np.int64)
    work = len(xyz) * xyz.shape[1] * count // 256
    parallel_map(lambda cloud: _sampling_kernels.farthest(clouds[cloud], chosen[cloud]), range(len(xyz)), work)
    return torch.from_numpy(chosen)


def _farthest_on_device(xyz: Tensor, count: int) -> Tensor:
    order = canonical_order(xyz)
    xyz = take(xyz, order)
    gaps = torch.full_like(xyz[..., :1], torch.inf)
    chosen = [torch.linalg.vector_norm(xyz - xyz.mean(1, keepdim=True), dim=-1, keepdim=True).argmax(1, keepdim=True)]
    for _ in range(count - 1):
        offsets = xyz - xyz.gather(1, chosen[-1].expand(-1, 1, 3))
        gaps = gaps.minimum(torch.linalg.vector_norm(offsets, dim=-1, keepdim=True)).scatter_(1, chosen[-1], -1.0)
        chosen.append(gaps.argmax(1, keepdim=True))
    return order.gather(1, torch.cat(chosen, 1)[..., 0])


def resize(points: Tensor, size: int) -> Tensor:
    """Bring (...,N,C) to `size` points: an even draw of them, or all of them and then repeats, never zeros."""
    count = points.shape[-2]
    if count == size:
        return points
    order = shuffled_order(points, seed=0)
    if size < count:
        indices = order[..., :size].sort().values
    else:
        places = torch.arange(size, device=points.device)
        indices = torch.where(places < count, places, order[..., places % count])
    return points.take_along_dim(indices[..., None], -2)


def pad(clouds: Sequence[Tensor], size: int) -> Tensor:
    """Unequal (N,C) clouds as one batch of `size`, where each is followed by repeats spread evenly over it."""
    if all(len(cloud) == size for cloud in clouds):
        return torch.stack(list(clouds))
    padded = torch.nn.utils.rnn.pad_sequence(list(clouds), batch_first=True, padding_value=torch.inf)
    counts = torch.tensor([len(cloud) for cloud in clouds], device=padded.device)[:, None]
    places = torch.arange(size, device=padded.device)
    repeats = canonical_order(padded).gather(1, (places - counts).clamp(min=0) * counts // (size - counts).clamp(min=1))
    return take(padded, torch.where(places < counts, places, repeats))


def fibonacci_sphere(count: int) -> Tensor:
    """`count` evenly spread unit vectors."""
    places = torch.arange(count) + 0.5
    height, angle = 1 - 2 * places / count, places * torch.pi * (1 + 5**0.5)
    ring = (1 - height**2).sqrt()
    return torch.stack([ring * angle.cos(), height, ring * angle.sin()], -1)
