"""The plane through each point and its nearest neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.clouds import take
from pcrobust._core.threads import has_kernels, parallel_map


class Planes(NamedTuple):
    """Each is (B,N,3). `spreads` are the neighbourhood's standard deviations, the one along the normal first."""

    centres: Tensor
    normals: Tensor
    spreads: Tensor

    @property
    def thickness(self) -> Tensor:
        """0 on a plane or a line, and near 1 inside a blob."""
        return self.spreads[..., 0] / self.spreads[..., 2].clamp(min=1e-30)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Over a last axis of three, where this is several times faster than a sum."""
    (a, b, c), (x, y, z) = first.unbind(-1), second.unbind(-1)
    return a * x + b * y + c * z


def local_planes(xyz: Tensor, neighbors: Tensor) -> Planes:
    if has_kernels(xyz):
        from pcrobust.geometry._plane_kernels import fit_planes

        points, lists, found = xyz.double().numpy(), neighbors.numpy(), np.empty((3, *xyz.shape), np.float32)

        def fit(cloud: int) -> None:
            found[:, cloud] = fit_planes(points[cloud], lists[cloud], lists.shape[2])

        parallel_map(fit, range(len(xyz)), xyz[..., 0].numel() // 4)
        return Planes(*torch.from_numpy(found))
    offsets = torch.nn.functional.pad(take(xyz, neighbors) - xyz[:, :, None], (0, 0, 1, 0))
    centred = offsets - (mean := offsets.mean(2))[:, :, None]
    variances, normals = smallest_axis((centred[..., None] * centred[..., None, :]).mean(2))
    return Planes(xyz + mean, normals, variances.sqrt())


def smallest_axis(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues of (...,3,3) matrices, and the unit eigenvector of the smallest, in closed form."""
    eye = torch.eye(3, device=covariances.device)
    trace = (covariances * eye).sum((-2, -1)).clamp(min=1e-30)
    unit = covariances / trace[..., None, None]
    cofactors = adjugate(unit)
    minors, determinant = (cofactors * eye).sum((-2, -1)), dot(unit[..., 0, :], cofactors[..., 0, :])
    low = torch.zeros_like(trace)
    for _ in range(8):  # from below, Newton's method rises straight to the smallest root
        low = low - (((low - 1) * low + minors) * low - determinant) / ((3 * low - 2) * low + minors).clamp(min=1e-12)
    low = low.clamp(0.0, 1 / 3)
    middle = ((1 - low - ((1 - low) ** 2 - 4 * (minors - low * (1 - low))).relu().sqrt()) / 2).maximum(low)
    # Each row of this adjugate is a multiple of the eigenvector. The one with the largest diagonal is the most exact.
    rows = adjugate(unit - low[..., None, None] * eye)
    vector = (rows * (torch.arange(3, device=eye.device) == (rows * eye).sum(-1).argmax(-1, True))[..., None]).sum(-2)
    values = torch.stack([low, middle, 1 - low - middle], -1) * trace[..., None]
    return values, vector / dot(vector, vector).sqrt().clamp(min=1e-30)[..., None]


def adjugate(symmetric: Tensor) -> Tensor:
    return torch.linalg.cross(symmetric.roll(-1, -2), symmetric.roll(-2, -2))
