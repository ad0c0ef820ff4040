"""Undoing a rotation: most objects were stored with their flat sides along the axes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pcrobust._core.checks import check_real
from pcrobust._core.clouds import Clouds
from pcrobust.geometry.forms import AnyClouds, read_clouds
from pcrobust.geometry.sampling import fibonacci_sphere
from pcrobust.geometry.surface import Surface, map_surfaces
from pcrobust.geometry.transforms import transform, with_xyz

GAIN = 0.12  # nats
_LARGEST_TURN = 50  # degrees; beyond it another of the cube's 24 poses is nearer
_MOST_NORMALS = 512


class Pose(NamedTuple):
    """`points @ rotation` is aligned, which sharpens the cloud's three axis profiles by `gain` nats."""

    rotation: np.ndarray
    gain: float

    @property
    def degrees(self) -> float:
        return float(np.degrees(np.arccos(np.clip((np.trace(self.rotation) - 1) / 2, -1, 1))))


UPRIGHT = Pose(np.eye(3), 0.0)


@functools.cache
def _grid() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Candidate rotations, a prior that favours small ones, directions, and the direction of each candidate's axes."""
    from scipy.spatial.transform import Rotation

    vectors = np.mgrid[-48:49:8, -48:49:8, -48:49:8].reshape(3, -1).T
    angles = np.linalg.norm(vectors, axis=1) / _LARGEST_TURN
    frames = Rotation.from_rotvec(vectors[angles <= 1], degrees=True).as_matrix()
    directions = fibonacci_sphere(1000).numpy()[:500]
    return frames, 1 - 0.1 * angles[angles <= 1] ** 2, directions.T.copy(), np.abs(directions @ frames).argmax(1)


def _directions(surface: Surface) -> tuple[np.ndarray, np.ndarray]:
    """Normals weighted by flatness, and the principal axes weighted by how distinct they are."""
    normals, weights = [], []
    every = slice(None, None, -(-len(surface) // _MOST_NORMALS))
    for planes, flat in ((surface.planes, 0.25), (surface.small_planes, 0.12)):
        normals.append(planes.normals[every])
        weights.append((1 + (planes.spreads[every, 0] / (planes.spreads[every, 1] * flat + 1e-300)) ** 2) ** -2)
    flatness = np.concatenate(weights)
    variances, axes = np.linalg.eigh(np.cov(surface.xyz.T))
    gaps = 1 - (variances[:-1] + 1e-9 * variances[2]) / (variances[1:] + 1e-9 * variances[2])
    distinct = np.array([gaps[0], gaps.min(), gaps[1]])
    return np.concatenate([*normals, axes.T]), np.concatenate([flatness / (flatness.sum() + 10), 0.06 * distinct**2])


def _refine(rotation: np.ndarray, directions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pull each axis towards the directions near it, ever more selectively."""
    for sharpness in (30, 30, 60, 60, 120, 120):
        cosines = directions @ rotation
        pull = directions.T @ (weights[:, None] * cosines * np.exp(sharpness * (cosines**2 - 1)))
        left, _, right = np.linalg.svd(pull + 1e-4 * rotation)
        rotation = left @ right if np.linalg.det(left @ right) > 0 else rotation
    return rotation


def _profile_entropy(xyz: np.ndarray) -> float:
    """Of the three coordinate histograms, for points in units of a bin. Flat sides along the axes make it small."""
    places = np.clip(xyz, -150, 150) + 152 + np.array([0, 304, 608])
    bins, upper = np.divmod(places.ravel(), 1)
    counts = np.bincount(bins.astype(int), 1 - upper, 912) + np.bincount(bins.astype(int) + 1, upper, 912)
    shares = np.convolve(counts, [0.25, 0.5, 0.25]) / len(xyz)
    return float(-shares @ np.log(shares + 1e-12))


def find_pose(surface: Surface) -> Pose:
    from pcrobust.geometry._surface_kernels import direction_density

    if not surface.usable:
        return UPRIGHT
    directions, weights = _directions(surface)
    if (weights @ (np.abs(directions) > np.cos(np.radians(2)))).sum() > 0.25:
        return UPRIGHT
    frames, prior, compass, axes = _grid()
    density = direction_density(compass, directions.astype(np.float32), weights.astype(np.float32))
    scores = np.sqrt(density + 0.003)[axes].sum(1) * prior
    centred = surface.xyz - surface.xyz.mean(0)
    centred /= 0.025 * np.sqrt((centred**2).sum(1).mean())
    before, poses = _profile_entropy(centred), [UPRIGHT]
    for _ in range(2):
        start = frames[scores.argmax()]
        scores[(frames * start).sum((1, 2)) > 1 + 2 * np.cos(0.3)] = 0
        rotation = _refine(start, directions, weights)
        poses.append(Pose(rotation, before - _profile_entropy(centred @ rotation)))
    return max(poses, key=lambda pose: pose.gain - 0.1 * np.radians(pose.degrees) ** 2)


def is_turned(pose: Pose, evidence: float) -> bool:
    return pose.gain > evidence and pose.degrees > 2


def turned(clouds: Clouds, poses: Sequence[Pose]) -> Clouds:
    """About each cloud's centroid."""
    points, centres = clouds.points, clouds.mean(clouds.xyz.detach().double())[:, None].to(clouds.points.dtype)
    rotations = torch.from_numpy(np.stack([pose.rotation for pose in poses]))
    moved = transform(with_xyz(points, points[..., :3] - centres), rotations)
    is_upright = torch.tensor([pose is UPRIGHT for pose in poses], device=points.device)[:, None, None]
    return clouds.with_points(torch.where(is_upright, points, with_xyz(moved, moved[..., :3] + centres)))


def align_pose(points: AnyClouds, *, evidence: float = GAIN) -> Any:
    """Turn each cloud by up to 50° so that its flat sides face the axes. Normals turn with it.

    A cloud is left as it is unless turning lowers the entropy of its x, y and z histograms by `evidence` nats.
    """
    form, evidence = read_clouds(points), check_real(evidence, "evidence")
    poses = [pose if is_turned(pose, evidence) else UPRIGHT for pose in map_surfaces(find_pose, form.clouds)]
    return form.edited(turned(form.clouds, poses))
