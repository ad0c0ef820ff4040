"""Surface denoising."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import check_real
from pcrobust.geometry.forms import AnyClouds, read_clouds
from pcrobust.geometry.neighbors import tree_search
from pcrobust.geometry.surface import Planes, Surface, map_surfaces, padded_like
from pcrobust.geometry.transforms import with_xyz

NOISE = 0.09  # spacings; six clean clouds in seven are smoother


def noise_level(surface: Surface) -> float:
    """How rough the smoothest quarter of the cloud is. Noise spares no part, whereas fine detail does."""
    return float(np.quantile(surface.gaps, 0.25)) if surface.usable else 0.0


def onto_flat_planes(surface: Surface) -> np.ndarray:
    """Shifts (n,3) onto the neighbours' planes, where the flattest count most. This keeps edges."""
    planes, neighbors = surface.planes, surface.neighbors
    shifts, total = np.zeros_like(surface.xyz), np.zeros((len(surface), 1))
    for column in neighbors.T:
        normals, weights = planes.normals[column], (surface.thickness[column, None] + 0.02) ** -2
        shifts -= weights * np.einsum("ij,ij->i", surface.xyz - planes.centres[column], normals)[:, None] * normals
        total += weights
    return shifts / total


def onto_wide_planes(surface: Surface) -> np.ndarray:
    """Shifts (n,3) onto the plane of 32 neighbours, for noise that is as large as the spacing."""
    from pcrobust.geometry._surface_kernels import fit_planes

    planes = Planes(*fit_planes(surface.xyz, tree_search(surface.xyz[None], 32).indices[0], 32))
    return -((surface.xyz - planes.centres) * planes.normals).sum(1, keepdims=True) * planes.normals


def shifted(cloud: Tensor, shifts: np.ndarray) -> Tensor:
    return with_xyz(cloud, cloud[:, :3] + torch.from_numpy(shifts).to(cloud))


def denoise(points: AnyClouds, *, evidence: float = NOISE) -> Any:
    """Move each point onto the surface that its neighbours span, if the cloud's noise exceeds `evidence` spacings."""
    form, evidence = read_clouds(points), check_real(evidence, "evidence")

    def shifts(surface: Surface) -> np.ndarray:
        return onto_flat_planes(surface)[surface.inverse] if noise_level(surface) > evidence else np.zeros((1, 3))

    clouds = form.clouds
    moved = clouds.xyz + padded_like(map_surfaces(shifts, clouds), clouds).to(clouds.xyz)
    return form.edited(clouds.with_points(with_xyz(clouds.points, moved)))
