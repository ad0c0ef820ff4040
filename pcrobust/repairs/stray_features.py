"""What the geometry around a point says about whether it belongs. None of it depends on position, rotation or units."""

import torch
from torch import Tensor

from pcrobust._core.clouds import take
from pcrobust.geometry.planes import dot
from pcrobust.geometry.surface import NEIGHBORS, Surface, quantile

FEATURES = 24


def _length(vectors: Tensor) -> Tensor:
    return dot(vectors, vectors).sqrt()


def stray_features(surface: Surface) -> Tensor:
    """(B,n,24), each of a size near 1."""
    xyz, distances, wide, small = surface.xyz, surface.distances, surface.planes, surface.small_planes
    reach, near, (heights, cosines) = distances[..., -1], distances[..., 5], surface.small_heights
    mutual = (distances <= take(reach, surface.neighbors)).float().mean(2)
    lists = surface.valid[..., None].expand_as(distances).flatten(1).float()
    listed = torch.zeros_like(reach).scatter_add(1, surface.neighbors.flatten(1), lists) / NEIGHBORS
    offset, radii = xyz - wide.centres, _length(xyz - surface.clouds.mean(xyz)[:, None])
    radius = quantile(radii, 0.5, surface.valid)
    features = [
        # Isolation.
        *((distances[..., rank] / surface.spacing + 0.05).log() for rank in (0, 1, 3, 7, 15)),
        4 * mutual - 3,
        3 * listed.clamp(max=2) - 3,
        4 * _length(offset) / reach - 1,
        4 * _length(xyz - small.centres) / near - 1,
        # Distance from a surface.
        (surface.gaps + 0.005).log() + 3,
        (heights.mean(2) / reach + 0.01).log() + 2,
        (dot(offset, wide.normals).abs() / reach + 0.01).log() + 3,
        # Whether the neighbours form a surface, a line or a blob.
        (wide.thickness + 0.02).log() + 1.5,
        (small.thickness + 0.02).log() + 2,
        4 * wide.spreads[..., 1] / wide.spreads[..., 2] - 3,
        4 * small.spreads[..., 1] / small.spreads[..., 2] - 2,
        4 * cosines.mean(2) - 3,
        2 * dot(wide.normals, small.normals).abs() - 1,
        # Whether it hangs together with the rest.
        surface.shares(surface.parts).log(),
        surface.shares(surface.parts_within(1.2 * surface.spacing)).log() / 2,
        (radii / radius + 0.2).log() * 2,
        (radii / quantile(radii, 0.9, surface.valid) + 0.2).log() * 2,
        # How finely the object is sampled.
        ((surface.spacing / radius).log() + 2).clamp(-1.5, 1.5).expand_as(reach),
        (surface.counts / 1024).log().clamp(-2.0, 1.5).expand_as(reach),
    ]
    return torch.stack(features, 1).nan_to_num(0).clamp(-5, 5).mT
