"""Refilling thinned clouds and holes, from the object's mirror image where it has one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import MAX_POINTS, check_entries, check_int
from pcrobust._core.clouds import Clouds
from pcrobust.geometry.forms import AnyClouds, read_clouds
from pcrobust.geometry.neighbors import tree_search
from pcrobust.geometry.sampling import resized
from pcrobust.geometry.surface import Surface, map_surfaces, once_a_surface
from pcrobust.geometry.transforms import append

USUAL_SIZE = 1024
_SYMMETRIC = 0.65  # the share of mirrored points that land on the cloud
_CLEARLY_SYMMETRIC = 0.78
_PARTLY_SYMMETRIC = 0.2
_SMALLEST_HOLE = 0.02  # of the usual size


class Mirror(NamedTuple):
    """The cloud's `images` in a plane across `axis`, their `gaps` to it in spacings, and the share that `match`."""

    axis: int
    images: np.ndarray
    gaps: np.ndarray
    match: float

    @property
    def missing(self) -> np.ndarray:
        return self.images[self.gaps > 1]


@once_a_surface
def find_mirrors(surface: Surface) -> list[Mirror]:
    """The planes across each axis. A hole can move the middle, so the origin is tried as well."""
    xyz, mirrors = surface.xyz, []
    for axis, (low, high) in enumerate(zip(xyz.min(0), xyz.max(0))):
        middle = (low + high) / 2
        for place in (middle, 0.0) if low < 0 < high and abs(middle) > 0.2 * surface.spacing else (middle,):
            images = xyz.copy()
            images[:, axis] = 2 * place - xyz[:, axis]
            gaps = tree_search(xyz[None], 1, images[None]).distances[0, :, 0] / surface.spacing
            away = np.abs(xyz[:, axis] - place) > surface.spacing / 2  # the rest match themselves
            mirrors.append(Mirror(axis, images, gaps, (away & (gaps < 0.7)).sum() / (away.sum() + 0.03 * len(xyz))))
    return mirrors


def completions(surface: Surface, mirrors: list[Mirror], size: int) -> list[Mirror]:
    """Up to two mirrors that would fill a hole, with no more points than the cloud lacks.

    An object may simply be lopsided. So there must be evidence of a hole: the rest is clearly symmetric, or the
    centroid has left the origin, where normalisation puts it, and the filling brings it back.
    """
    xyz, found = surface.xyz, []
    offset, radius = np.linalg.norm(xyz.mean(0)), np.linalg.norm(xyz, axis=1).max()
    for mirror in mirrors:
        if mirror.match > _PARTLY_SYMMETRIC and _SMALLEST_HOLE * size < len(mirror.missing) < 1.2 * (size - len(xyz)):
            remaining = np.linalg.norm(np.concatenate([xyz, mirror.missing]).mean(0))
            if mirror.match > _CLEARLY_SYMMETRIC or (offset > 0.04 * radius and remaining < 0.8 * offset):
                found.append((remaining / radius - 0.1 * mirror.match, mirror))
    return [mirror for _, mirror in sorted(found, key=lambda pair: pair[0])[:2]]


def new_points(surface: Surface, mirrors: list[Mirror], count: int) -> np.ndarray:
    """Mirror images in the widest gaps if the object is symmetric, and then points on the local planes."""
    generator, best = np.random.default_rng(0), max(mirrors, key=lambda mirror: mirror.match)
    widest = np.argsort(-best.gaps, kind="stable")[: count if best.match > _SYMMETRIC else 0]
    sources = np.resize(generator.permutation(len(surface)), count - len(widest))
    normals, steps = surface.small_planes.normals[sources], generator.normal(size=(len(sources), 3))
    steps -= (steps * normals).sum(1, keepdims=True) * normals
    return np.concatenate([best.images[widest], surface.xyz[sources] + 0.35 * surface.spacing * steps])


def extended(cloud: Tensor, xyz: np.ndarray) -> Tensor:
    """New points come shuffled, since some models group the first points that they find."""
    return append(cloud[None], torch.from_numpy(np.random.default_rng(0).permutation(xyz))[None])[0]


def refill(points: AnyClouds, *, size: int = USUAL_SIZE) -> Any:
    """Add points until each cloud has `size`, keeping the given ones first. Larger clouds are left as they are.

    New points are mirror images, for an object that is symmetric across an axis, and otherwise lie on local planes.
    """
    form, size = read_clouds(points), check_int(size, "size", 1, MAX_POINTS)
    check_entries(len(form.clouds) * size * form.clouds.points.shape[2], "lower size or split the batch")

    def missing(surface: Surface) -> np.ndarray | None:
        count = size - len(surface.inverse)
        return new_points(surface, find_mirrors(surface), count) if surface.usable and count > 0 else None

    parts = []
    for position, xyz in enumerate(map_surfaces(missing, form.clouds)):
        one = form.clouds.subset([position])
        filled = (
            resized(one, max(size, one.size)) if xyz is None else one.with_points(extended(one.points[0], xyz)[None])
        )
        parts.append(([position], filled))
    return form.edited(Clouds.join(parts))
