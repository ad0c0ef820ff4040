"""From a raw scan to what a model was trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._checks import MAX_POINTS, Points, as_batch, check_choice, check_int
from pcrobust.graph import components
from pcrobust.sampling import resize
from pcrobust.surface import NEIGHBORS, Surface
from pcrobust.transforms import to_unit_sphere, transform, with_xyz

# Rotations to Y up, each of which is its own inverse. That of Z is the one between ModelNet's meshes and its clouds.
_TO_Y_UP = {
    "x": [[0, 1, 0], [1, 0, 0], [0, 0, -1]],
    "y": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "z": [[-1, 0, 0], [0, 0, 1], [0, 1, 0]],
}


def up_rotation(up: str, to: str = "y") -> Tensor:
    check_choice(up, "up", _TO_Y_UP)
    check_choice(to, "to", _TO_Y_UP)
    return torch.tensor(_TO_Y_UP[up], dtype=torch.float64) @ torch.tensor(_TO_Y_UP[to], dtype=torch.float64)


def prepare(points: Points, *, up: str = "y", to: str = "y", size: int = 1024) -> Any:
    """Ready a scan for a model: upright, centred, in the unit sphere, with `size` points, as float32.

    Centring happens in float64, so georeferenced scans keep their detail. Outliers far outside the object are dropped,
    since they would shrink it. Other channels are carried along, and normals turn.

    Args:
        up: the scan's up axis. Most scanners and CAD programs use `"z"`.
        to: the model's. The usual ModelNet40 clouds use `"y"`.
    """
    batch, size, turn = as_batch(points), check_int(size, "size", 1, MAX_POINTS), up_rotation(up, to)
    clouds = []
    for cloud in batch.points.double():
        cloud = resize(cloud, min(len(cloud), max(4096, 2 * size)))
        cloud = resize(cloud[torch.from_numpy(~_far_out(Surface(cloud))).to(cloud.device)], size)
        cloud = with_xyz(cloud, cloud[:, :3] - cloud[0, :3])  # so that equal points become exactly zero
        clouds.append(to_unit_sphere(transform(cloud, turn)).float())
    return batch.restore(torch.stack(clouds))


def _far_out(surface: Surface) -> np.ndarray:
    """Beyond the bulk of the cloud, and either alone or in a tiny group. A thin part that reaches out is neither."""
    if not surface.usable:
        return np.zeros(len(surface.inverse), bool)
    radii = np.linalg.norm(surface.xyz - np.median(surface.xyz, 0), axis=1)
    bulk = np.quantile(radii, 0.9)
    labels = components(surface.neighbors, NEIGHBORS, surface.distances[:, 1] < max(3 * surface.spacing, 0.15 * bulk))
    return ((radii > 1.2 * bulk) & (np.bincount(labels)[labels] < 0.03 * len(surface)))[surface.inverse]
