"""ModelNet40-C's two scans from one viewpoint, for Y-up objects. Severity only picks the side that is seen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import require
from pcrobust.corruptions.point_hashes import Draws
from pcrobust.geometry.ordering import canonical_order
from pcrobust.geometry.transforms import to_unit_box, with_channels, with_xyz

_FOCAL_LENGTH = 365  # pixels
_FLIP_RADIUS = 30  # times the farthest point's distance; more would see through a sparse cloud


def _cameras(severity: int, draws: Draws, elevations: tuple[float, float], distance: float) -> Tensor:
    azimuth = draws.uniform(72 * severity - 36, 72 * severity + 36).double().deg2rad()
    elevation = draws.uniform(*elevations).double().deg2rad()
    level = elevation.cos()
    return distance * torch.stack([azimuth.sin() * level, elevation.sin(), azimuth.cos() * level], -1)


def visible_rows(xyz: np.ndarray, camera: np.ndarray, flip_radius: float = _FLIP_RADIUS) -> np.ndarray:
    """Hidden-point removal (Katz et al. 2007): visible points lie on the hull of the cloud's spherical flip."""
    from scipy.spatial import ConvexHull, QhullError

    rays = xyz - camera
    lengths = np.linalg.norm(rays, axis=1, keepdims=True)
    try:
        hull = ConvexHull(np.vstack([rays * (2 * flip_radius * lengths.max() / lengths - 1), np.zeros(3)]))
    except QhullError:  # too few points, or all in line with the camera: nothing is hidden
        return np.arange(len(xyz))
    return np.sort(hull.vertices)[:-1]


def _unhidden(cloud: Tensor, camera: Tensor) -> Tensor:
    cloud = to_unit_box(cloud[canonical_order(cloud)])
    return cloud[visible_rows(cloud[:, :3].numpy(force=True), camera.numpy())]


def _ray_cast(mesh: Any, cloud: Tensor, camera: Tensor) -> Tensor:
    """One ray for each pixel that can see the object. The mesh is in the cloud's frame."""
    require("embreex", "mesh")
    mesh, eye = mesh.copy(), camera.numpy()
    centre, half = mesh.bounds.mean(0), mesh.extents.max() / 2
    mesh.vertices = (mesh.vertices - centre) / half
    ahead = -eye / np.linalg.norm(eye)
    right = np.cross(ahead, [0, 1, 0]) / math.hypot(ahead[0], ahead[2])
    frame = np.stack([right, np.cross(right, ahead), ahead])
    corners = (mesh.vertices - eye) @ frame.T
    pixels = corners[:, :2] / corners[:, 2:] * _FOCAL_LENGTH
    u, v = np.meshgrid(*(np.arange(math.floor(low), high + 1) for low, high in zip(pixels.min(0), pixels.max(0))))
    rays = np.stack([u.ravel(), v.ravel(), np.full(u.size, _FOCAL_LENGTH)], 1) @ frame
    hits = mesh.ray.intersects_location(np.broadcast_to(eye, rays.shape), rays, multiple_hits=False)[0]
    if not len(hits):
        raise ValueError("mesh shows no surface to the camera; pass one with faces, or leave mesh out")
    boxed = with_xyz(cloud, (cloud[:, :3] - torch.from_numpy(centre)) / half)
    return with_channels(torch.from_numpy(hits)[None], boxed[None])[0]


def _visible(points: Tensor, cameras: Tensor, meshes: Sequence[Any] | None) -> list[Tensor]:
    if meshes is None:
        return [_unhidden(cloud, camera) for cloud, camera in zip(points, cameras)]
    return [_ray_cast(mesh, cloud, camera) for mesh, cloud, camera in zip(meshes, points, cameras)]


def _draw(cloud: Tensor, size: int, seed: Tensor, replace: bool) -> Tensor:
    return cloud[np.random.default_rng(int(seed)).choice(len(cloud), size, replace=replace or len(cloud) < size)]


def occlusion(points: Tensor, severity: int, draws: Draws, meshes: Sequence[Any] | None = None) -> Tensor:
    views = _visible(points, _cameras(severity, draws, (30, 60), 3), meshes)
    seeds = draws.integers(2**23)
    return to_unit_box(torch.stack([_draw(view, points.shape[1], seed, False) for view, seed in zip(views, seeds)]))


def lidar(points: Tensor, severity: int, draws: Draws, meshes: Sequence[Any] | None = None) -> Tensor:
    cameras, count, scans = _cameras(severity, draws, (22.5, 22.5), 5), points.shape[1], []
    for view, camera, seed in zip(_visible(points, cameras, meshes), cameras, draws.integers(2**23)):
        view = _draw(view, min(count, len(view)), seed, False)
        x, y, z = (view[:, :3] - camera).unbind(1)
        polar = torch.atan2(torch.hypot(x, z), y).rad2deg()
        beam = (polar - polar.min()).floor() + 0.5 + polar.min()
        caught = (polar - beam).abs() <= max(0.25, float((polar - beam).detach().abs().min()))
        beam, azimuth = beam.deg2rad(), torch.atan2(z, x)
        directions = torch.stack([beam.sin() * azimuth.cos(), beam.cos(), beam.sin() * azimuth.sin()], 1)
        snapped = with_xyz(view, camera + directions * (view[:, :3] - camera).norm(dim=1, keepdim=True))
        scans.append(_draw(snapped[caught], max(1, count * 3 // 4), seed + 1, True))
    return torch.stack(scans)


CORRUPTIONS = {"occlusion": occlusion, "lidar": lidar}
