"""What the geometry around a point says about whether it belongs. No clue depends on position, rotation or units."""

import numpy as np

from pcrobust.geometry.surface import NEIGHBORS, Surface, components, once_a_surface

_LINKS = 8


def find_clues(surface: Surface) -> np.ndarray:
    """(n,24), each of a size near 1."""
    from pcrobust.repairs._stray_kernels import agreement

    xyz, distances, wide, small = surface.xyz, surface.distances, surface.planes, surface.small_planes
    reach, near = distances[:, -1], distances[:, 5]
    height, parallel, mutual, listed = agreement(xyz, surface.neighbors, small.centres, small.normals)
    offset, radii = xyz - wide.centres, np.linalg.norm(xyz - xyz.mean(0), axis=1)
    radius = np.median(radii)
    clues = [
        # Isolation.
        *np.log(distances.T[[0, 1, 3, 7, 15]] / surface.spacing + 0.05),
        4 * mutual - 3,
        3 * np.minimum(listed, 2) - 3,
        4 * np.linalg.norm(offset, axis=1) / reach - 1,
        4 * np.linalg.norm(xyz - small.centres, axis=1) / near - 1,
        # Distance from a surface.
        np.log(surface.gaps + 0.005) + 3,
        np.log(height / reach + 0.01) + 2,
        np.log(np.abs((offset * wide.normals).sum(1)) / reach + 0.01) + 3,
        # Whether the neighbours form a surface, a line or a blob.
        np.log(surface.thickness + 0.02) + 1.5,
        np.log(small.spreads[:, 0] / small.spreads[:, 2] + 0.02) + 2,
        4 * wide.spreads[:, 1] / wide.spreads[:, 2] - 3,
        4 * small.spreads[:, 1] / small.spreads[:, 2] - 2,
        4 * parallel - 3,
        2 * np.abs((wide.normals * small.normals).sum(1)) - 1,
        # Whether it hangs together with the rest.
        np.log(_shares(find_components(surface))),
        np.log(part_shares(surface, surface.spacing)) / 2,
        np.log(radii / radius + 0.2) * 2,
        np.log(radii / np.quantile(radii, 0.9) + 0.2) * 2,
        # How finely the object is sampled.
        np.full(len(xyz), np.clip(np.log(surface.spacing / radius) + 2, -1.5, 1.5)),
        np.full(len(xyz), np.clip(np.log(len(xyz) / 1024), -2, 1.5)),
    ]
    return np.stack(clues, 1, dtype=np.float32).clip(-5, 5)


@once_a_surface
def find_components(surface: Surface) -> np.ndarray:
    """Each point's label in the graph of its nearest few neighbours, however far away they are."""
    return components(surface.neighbors, _LINKS)


def part_shares(surface: Surface, spacing: float) -> np.ndarray:
    """For each point, the share of the cloud that it reaches in steps of about `spacing`."""
    steps = np.where(surface.distances < 1.2 * spacing, surface.neighbors, np.arange(len(surface))[:, None])
    return _shares(components(steps, NEIGHBORS))


def _shares(labels: np.ndarray) -> np.ndarray:
    return np.bincount(labels)[labels] / len(labels)
