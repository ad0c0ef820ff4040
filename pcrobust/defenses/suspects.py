"""Where a trigger may be: segments ranked by attention, and by how unlike the rest of the object they look."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from pcrobust._core.checks import check_choice, check_int, check_real
from pcrobust.geometry.graph import components
from pcrobust.geometry.segments import SCALE, THRESHOLD, ball_members, pick_centres, voxel_members, wavelet_members
from pcrobust.geometry.surface import NEIGHBORS, Surface
from pcrobust.repairs.filling import find_mirrors
from pcrobust.repairs.strays import LARGEST_CLUSTER, find_detached

SUSPECT = 3.0  # the suspicion from which a point joins a suspect that it touches


@dataclass(frozen=True)
class Search:
    """How suspects are found. See `purify_select` for the meaning of each field."""

    ranking: str = "suspicion"
    segments: str = "wavelet"
    centres: int = 32
    scale: float = SCALE
    suspects: int = 4
    grow: bool = True

    def __post_init__(self) -> None:
        check_choice(self.ranking, "ranking", ("suspicion", "attention", "random"))
        check_choice(self.segments, "segments", ("wavelet", "ball", "voxel"))
        check_int(self.centres, "centres", 1, 4096)
        check_int(self.suspects, "suspects")
        check_real(self.scale, "scale", 0.01, 1000)


class Suspects(NamedTuple):
    masks: list[np.ndarray]
    scores: np.ndarray  # of each point
    strength: float  # the mean score of the most suspicious points


def suspicion(surface: Surface, attention: np.ndarray) -> np.ndarray:
    """High where points draw attention, lie denser than the object, and have no counterpart in its mirror image.

    The weights are a logistic fit to triggers on training clouds.
    """
    smooth, mirror = surface.smooth, max(find_mirrors(surface), key=lambda mirror: mirror.match)
    noticed = np.log(smooth(smooth(attention / (attention.mean() + 1e-30))) + 0.1)
    dense = np.maximum(smooth(np.log(surface.spacing / surface.spacings)), 0)
    lopsided = np.log(smooth(mirror.gaps) + 0.2) * mirror.match
    return 1.8 * noticed + 9 * dense + 4.1 * lopsided


def _members(surface: Surface, search: Search) -> np.ndarray:
    centres = pick_centres(surface.xyz, search.centres)
    if search.segments == "wavelet":
        options = search.scale, THRESHOLD, search.grow
        return wavelet_members(surface.xyz, surface.neighbors, centres, *options)
    return (ball_members if search.segments == "ball" else voxel_members)(surface.xyz, centres)


def find_suspects(surface: Surface, attention: np.ndarray, search: Search, beyond: float = -np.inf) -> Suspects:
    """The top segments. With `grow`, one joint suspect: their suspicious points, and all such that touch those.

    There are none unless the cloud's strength lies `beyond` the given one.
    """
    segments = cache(lambda: _members(surface, search))  # most clouds are settled without them
    if search.ranking == "random":
        scores = np.random.default_rng(len(surface)).normal(size=search.centres) @ segments()
    else:
        scores = suspicion(surface, attention) if search.ranking == "suspicion" else attention
    descending = np.sort(scores)[::-1]
    strength = float(descending[: max(1, len(scores) // 32)].mean())
    if strength <= beyond:
        return Suspects([], scores, strength)
    members = segments()
    means = np.array([scores[member].mean() for member in members])
    top = members[np.argsort(-means, kind="stable")[: search.suspects]]
    if not search.grow:
        return Suspects(list(top), scores, strength)
    floor = descending[int(LARGEST_CLUSTER * len(scores))]
    high = scores > (max(floor, min(SUSPECT, strength - 1)) if search.ranking == "suspicion" else floor)
    labels = components(surface.neighbors, NEIGHBORS, high)
    joint = np.isin(labels, labels[top.any(0) & high]) | np.any(find_detached(surface), 0)
    return Suspects([joint] if joint.any() else [], scores, strength)
