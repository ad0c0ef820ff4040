"""`_hash_kernels` in plain torch, for any device. Keys are int64, whose products wrap as unsigned ones do."""

import torch
from torch import Tensor

from pcrobust.geometry.ordering import ranks


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)


def _mix(values: Tensor) -> Tensor:
    values = (values ^ _shifted(values, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    values = (values ^ _shifted(values, 27)) * (0x94D049BB133111EB - 2**64)
    return values ^ _shifted(values, 31)


def _hash_points(xyz: Tensor) -> Tensor:
    x, y, z = xyz.double().contiguous().view(torch.int64).unbind(-1)
    return _mix(_mix(_mix(1 + x) + y) + z)


def cloud_keys(xyz: Tensor, salts: Tensor) -> Tensor:
    return _mix(_mix(salts + 1) + _hash_points(xyz).sum(1))


def point_keys(xyz: Tensor, clouds: Tensor) -> Tensor:
    return _hash_points(xyz) ^ clouds[:, None]


def uniforms(keys: Tensor, first: int, count: int, low: float = 0, high: float = 1) -> Tensor:
    steps = torch.arange(first + 1, first + count + 1, device=keys.device) * (0x9E3779B97F4A7C15 - 2**64)
    return (_shifted(_mix(keys[..., None] + steps), 41).float() + 0.5) * 2.0**-23 * (high - low) + low


def lots(keys: Tensor, first: int) -> Tensor:
    coarse, fine = uniforms(keys, first, 2).double().unbind(-1)
    return coarse + fine * 2.0**-23


def lowest_of_each(rows: Tensor, counts: Tensor | int) -> Tensor:
    return ranks(rows.argsort(1)) < counts


def carve(xyz: Tensor, first: Tensor, second: Tensor, sizes: Tensor, share: float) -> Tensor:
    keep, xyz = torch.ones_like(first, dtype=torch.bool), xyz.double()
    for size in sizes.T[..., None]:
        size = size.minimum(keep.sum(1, keepdim=True) - 1)
        centres = xyz.take_along_dim(first.masked_fill(~keep, torch.inf).argmin(1)[:, None, None], 1)
        gaps = (xyz - centres).square().sum(-1) * (1 + 1e-9 * second)
        hole = lowest_of_each(gaps.masked_fill(~keep, torch.inf), size)
        keep = keep & ~lowest_of_each(second.masked_fill(~hole, torch.inf), (size.double() * share).round())
    return keep
