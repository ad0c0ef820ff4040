"""Removing points that lie on no surface, and small clusters that are detached from the object."""

from typing import Any

import numpy as np

from pcrobust._checks import Points, as_batch, check_real
from pcrobust.graph import components
from pcrobust.surface import NEIGHBORS, Surface, select

CONTAMINATION = 10.2  # the worst scores of 19 clean clouds in 20 stay below this
STRAY = 7.5
LARGEST_CLUSTER = 0.14  # of the cloud; a larger part belongs to the object
_CERTAIN, _WIDESPREAD = 10.0, 0.01  # a score, and the share of the points above it
_LARGEST_CRUMB = 0.03
_LINKS = 8


def stray_scores(surface: Surface) -> np.ndarray:
    """Log-odds, up to a constant, that each point was added. The weights are a logistic fit to training clouds."""
    off_plane = np.log(surface.gaps + 0.02)
    one_sided = np.linalg.norm(surface.xyz - surface.planes.centres, axis=1) / surface.distances[:, -1]
    isolated = np.log(surface.distances[:, :2].mean(1) / surface.spacing + 0.1)
    noise = np.median(off_plane)
    scores = 1.3 * off_plane - 0.7 * noise + 5 * one_sided + 2.3 * isolated + 11 * surface.smooth(surface.thickness)
    return scores - 0.7 * max(0, np.quantile(scores, 0.25) - 3)  # foliage is like clutter throughout, and is no clutter


def contamination(scores: np.ndarray) -> float:
    """The mean score of the worst points, or the very worst's if it stands far out alone."""
    worst = np.sort(scores)[-max(3, len(scores) // 150) :]
    return float(max(worst.mean(), worst[-1] - 3))


def find_strays(surface: Surface, evidence: float = CONTAMINATION, doubtful: bool = True) -> np.ndarray:
    """Nothing, unless some points are beyond doubt. Then the doubtful ones go too, but only the worse part."""
    if not surface.usable or contamination(scores := stray_scores(surface)) <= evidence:
        return np.zeros(len(surface), bool)
    if not doubtful:
        return scores > max(_CERTAIN - 0.5, np.median(scores))
    if (scores > _CERTAIN).mean() <= _WIDESPREAD:
        return scores > max(STRAY, np.median(scores))
    # Among many strays, some prop each other up. They stand out once the worst are gone.
    found = scores > max(STRAY - 0.5, np.median(scores))
    if (rest := Surface(surface.xyz[~found])).usable:
        scores = stray_scores(rest)
        found[~found] = (scores > max(STRAY - 1, np.quantile(scores, 0.75)))[rest.inverse]
    return found


def find_crumbs(surface: Surface) -> np.ndarray:
    """The points of tiny groups that no short step joins to the rest. In such a group, strays hide their isolation."""
    if not surface.usable:
        return np.zeros(len(surface), bool)
    own = np.arange(len(surface))[:, None]
    labels = components(np.where(surface.distances < 1.2 * surface.spacing, surface.neighbors, own), NEIGHBORS)
    crumbs = np.bincount(labels)[labels] <= _LARGEST_CRUMB * len(surface)
    return crumbs & (crumbs.mean() < 2 * LARGEST_CLUSTER)


def find_detached(surface: Surface) -> tuple[np.ndarray, np.ndarray]:
    """The points of small detached components: those sampled unlike the object, and those that could be its parts."""
    foreign, alike = np.zeros((2, len(surface)), bool)
    if not surface.usable:
        return foreign, alike
    labels = np.unique(components(surface.neighbors, _LINKS), return_inverse=True)[1]
    sizes = np.bincount(labels)
    small = (sizes <= LARGEST_CLUSTER * len(surface))[labels]
    if not 0 < small.mean() <= 2 * LARGEST_CLUSTER:  # an object of many small parts has no main body
        return foreign, alike
    # A part of the object was sampled like the rest of it: as densely, and on as smooth a surface.
    spacing = np.bincount(labels, surface.spacings) / sizes / np.median(surface.spacings[~small])
    roughness = np.bincount(labels, surface.gaps) / sizes / spacing
    unlike = ((spacing < 0.8) | (spacing > 1.35) | (roughness > max(0.1, 1.1 * surface.gaps[~small].mean())))[labels]
    return small & unlike, small & ~unlike


def stray_select(points: Points, *, evidence: float = CONTAMINATION, doubtful: bool = True) -> Any:
    """The keep mask (B,N) without isolated points and clutter. A cloud that shows no `evidence` of any keeps all.

    A point is suspect if it is far from its neighbours, to one side of them, off every small plane nearby, and in a
    thick neighbourhood. `doubtful` points go too, since a classifier minds one stray more than many lost points.
    """
    batch, evidence = as_batch(points), check_real(evidence, "evidence")
    return batch.restore(select(lambda surface: find_strays(surface, evidence, doubtful), batch))


def attached_select(points: Points) -> Any:
    """The keep mask (B,N) without small detached clusters that are denser, sparser or thicker than the object."""
    batch = as_batch(points)
    return batch.restore(select(lambda surface: find_detached(surface)[0], batch))
