"""The `scans` suite: what sensors deliver of a Y-up object in the unit sphere.

Each result has as many distinct points as its input, and is fitted to the unit sphere again, so neither count nor
origin is a cue. These generators share no code with `damage`, which trains the restorer.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pcrobust.corruptions.point_hashes import Draws
from pcrobust.corruptions.visibility import visible_rows
from pcrobust.geometry.neighbors import tree_search
from pcrobust.geometry.ordering import canonical_order
from pcrobust.geometry.transforms import rotation, to_unit_sphere, transform, with_channels

Generator = np.random.Generator

_FLIP_RADIUS = 30  # of hidden-point removal, for a camera at distance 1; less hides surfaces that are seen at a slant
_DENSER = 4  # times as many points stand for the surface, before a scan is drawn from it


def _surface(xyz: np.ndarray, generator: Generator) -> np.ndarray:
    """The points, and more on the plane through each one's nearest neighbours."""
    distances, neighbors = (part[0] for part in tree_search(xyz[None], min(7, len(xyz)), xyz[None]))
    patches = xyz[neighbors] - xyz[neighbors].mean(1, keepdims=True)
    tangents = np.linalg.eigh(np.einsum("nki,nkj->nij", patches, patches))[1][..., 1:]
    steps = generator.normal(size=(_DENSER - 1, len(xyz), 2)) * 0.35 * distances.mean(1, keepdims=True)
    return np.concatenate([xyz, *(xyz + np.einsum("nij,cnj->cni", tangents, steps))])


def _drawn(xyz: np.ndarray, count: int, generator: Generator) -> np.ndarray:
    while len(xyz) < count:
        xyz = _surface(xyz, generator)
    return generator.permutation(xyz)[:count]


def _camera(generator: Generator, lowest: float, highest: float) -> np.ndarray:
    azimuth, elevation = generator.uniform(0, 2 * np.pi), np.radians(generator.uniform(lowest, highest))
    return 3 * np.array([np.sin(azimuth) * np.cos(elevation), np.sin(elevation), np.cos(azimuth) * np.cos(elevation)])


def _rays(xyz: np.ndarray, camera: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions and ranges of the points that the camera sees."""
    xyz = xyz[visible_rows(xyz, camera, _FLIP_RADIUS * (camera @ camera))]
    ranges = np.linalg.norm(xyz - camera, axis=1, keepdims=True)
    return (xyz - camera) / ranges, ranges


def _beside(xyz: np.ndarray, others: np.ndarray, share: float, generator: Generator) -> np.ndarray:
    """With so many of `others` that they are `share` of the whole."""
    return np.concatenate([xyz, _drawn(others, round(len(xyz) * share / (1 - share)), generator)])


def single_view(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    camera = _camera(generator, 10, 45)
    directions, ranges = _rays(xyz, camera)
    return camera + directions * generator.normal(ranges, 0.002 * severity)


def lidar_lines(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    camera = 3 * _camera(generator, 0, 12)
    directions, ranges = _rays(xyz, camera)
    slopes = np.arcsin(directions[:, 1])
    pitch = max(np.ptp(slopes) / (32, 24, 16, 12, 8)[severity - 1], 1e-9)
    lines = np.floor((slopes - slopes.min()) / pitch) * pitch + pitch / 2 + slopes.min()
    is_hit = np.abs(slopes - lines) <= np.quantile(np.abs(slopes - lines), 0.7)
    azimuths = np.arctan2(directions[:, 2], directions[:, 0])
    # Each hit gives several returns along its line, so that none need be made up between the lines.
    rows = np.resize(np.flatnonzero(is_hit), len(xyz))
    azimuths, lines = generator.normal(azimuths[rows], 0.001), lines[rows]
    directions = np.stack([np.cos(azimuths) * np.cos(lines), np.sin(lines), np.sin(azimuths) * np.cos(lines)], 1)
    return camera + directions * generator.normal(ranges[rows], 0.005)


def holes(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    for share in generator.dirichlet([4] * generator.integers(1, 5)) * 0.1 * severity * len(xyz):
        gaps = np.linalg.norm(xyz - generator.choice(xyz), axis=1)
        xyz = xyz[np.argsort(gaps)[int(share) :]]
    return xyz


def floor(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    """A disc of floor or table under the object."""
    low, high = xyz.min(0), xyz.max(0)
    radii = np.hypot(*(high - low)[::2]) / 2 * generator.uniform(0.9, 1.3) * np.sqrt(generator.random(len(xyz)))
    angles, heights = generator.uniform(0, 2 * np.pi, len(xyz)), generator.normal(low[1], 0.004, len(xyz))
    disc = np.stack([radii * np.cos(angles), heights, radii * np.sin(angles)], 1) + (low + high) / 2 * [1, 0, 1]
    return _beside(xyz, disc, 0.08 * severity, generator)


def wall(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    low, high, axis = xyz.min(0), xyz.max(0), generator.choice([0, 2])
    sheet = generator.uniform(low - 0.2 * np.array([1, 0, 1]), high + 0.2, (len(xyz), 3))
    gap = generator.uniform(0, 0.1)
    sheet[:, axis] = generator.normal(generator.choice([low[axis] - gap, high[axis] + gap]), 0.004, len(xyz))
    return _beside(xyz, sheet, 0.08 * severity, generator)


def neighbor(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    """The near end of a second such object, which stands beside the first with another heading."""
    side, turn = _camera(generator, 0, 0) / 3, rotation(torch.tensor([0, generator.uniform(0, 2 * np.pi), 0]))
    other = xyz @ turn.numpy()
    other += side * ((xyz @ side).max() - (other @ side).min() + generator.uniform(0, 0.1))
    return np.concatenate([xyz, other[np.argsort(other @ side)[: round(0.06 * severity * len(xyz))]]])


def depth_camera(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    """One view, whose depth comes in steps, and whose edges trail off along the rays."""
    camera = _camera(generator, 10, 45)
    directions, ranges = _rays(xyz, camera)
    neighbors = tree_search(directions[None], min(12, len(directions)), directions[None]).indices[0]
    one_sided = np.linalg.norm(directions[neighbors].mean(1) - directions, axis=1)
    flying = np.argsort(-one_sided)[: round(0.02 * severity * len(ranges))]
    ranges[flying] += generator.uniform(0, 0.5, (len(flying), 1))
    slants, step = directions @ (-camera[:, None] / 3), 0.01 * severity
    return camera + directions * np.round(ranges * slants / step) * step / slants


def _several(xyz: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    mild = (severity + 1) // 2
    return holes(floor(single_view(xyz, severity, generator), mild, generator), mild, generator)


def _scanned(kind: Callable[..., np.ndarray], points: Tensor, severity: int, draws: Draws) -> Tensor:
    scans = []
    for cloud, seed in zip(points, draws.integers(2**23).tolist()):
        cloud, generator = cloud[canonical_order(cloud)], np.random.default_rng(seed)
        xyz = kind(_surface(cloud[:, :3].double().numpy(force=True), generator), severity, generator)
        scans.append(with_channels(torch.from_numpy(_drawn(xyz, len(cloud), generator))[None], cloud[None]))
    return to_unit_sphere(torch.cat(scans))


def heading(points: Tensor, severity: int, draws: Draws) -> Tensor:
    angles = draws.uniform(-np.pi * severity / 5, np.pi * severity / 5, 1).double()
    return to_unit_sphere(transform(points, rotation(angles * angles.new_tensor([0, 1, 0]))))


def several(points: Tensor, severity: int, draws: Draws) -> Tensor:
    """A single view with a floor and holes, at an unknown heading."""
    return heading(_scanned(_several, points, severity, draws), severity, draws)


SEEN: dict[str, Callable[..., Tensor]] = {
    **{kind.__name__: partial(_scanned, kind) for kind in (single_view, lidar_lines, holes, floor, wall)},
    "heading": heading,
    "several": several,
}
KEPT_OUT = {kind.__name__: partial(_scanned, kind) for kind in (neighbor, depth_camera)}  # of all training
CORRUPTIONS: dict[str, Callable[..., Tensor]] = {**SEEN, **KEPT_OUT}
