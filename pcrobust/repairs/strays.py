"""Removing points that lie on no surface, and small clusters that are detached from the object."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._core.checks import check_real
from pcrobust.geometry.forms import AnyClouds, read_clouds
from pcrobust.geometry.surface import Surface, once_a_surface, select
from pcrobust.repairs.stray_features import find_clues, find_components, part_shares

WEIGHTS = Path(__file__).with_name("stray_scorer.safetensors")  # written by benchmarks/fit_strays.py
EVEN_ODDS = 8.0  # the score of a point that is as likely a stray as not
CONTAMINATION = 10.2  # the worst scores of 99 clean clouds in 100 stay below this
LARGEST_CLUSTER = 0.14  # of the cloud; a larger part belongs to the object
_CONCEIVABLE, _POSSIBLE, _DOUBTFUL, _CERTAIN = 3.0, 6.5, 7.3, 10.0
_REMOTE = 8  # times its neighbours' own spacing
_LARGEST_CRUMB = 0.03


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    return load_file(WEIGHTS)


@once_a_surface
def stray_scores(surface: Surface) -> np.ndarray:
    """Log-odds, plus `EVEN_ODDS`, that each point was added.

    A small network turns each point's clues into a state, and then lets it hear its neighbours and the whole cloud.
    """
    from pcrobust.repairs._stray_kernels import exchange, rectified

    weights = _weights()
    states = rectified(find_clues(surface), weights["first"], weights["first_bias"])
    for layer in zip(weights["local"], weights["whole"], weights["local_bias"]):
        states = exchange(states, surface.neighbors, *layer)
    scores = np.einsum("ij,j->i", states, weights["last"]) + weights["last_bias"] + EVEN_ODDS
    # The network's scores level off, whereas a point that is ever further from its neighbours is ever more certain.
    return scores + 5 * np.log(np.maximum(surface.spacings / surface.smooth(surface.spacings) / _REMOTE, 1))


def contamination(scores: np.ndarray) -> float:
    """The mean score of the worst points, or the very worst's if it stands far out alone."""
    worst = np.sort(scores)[-max(3, len(scores) // 150) :]
    return float(max(worst.mean(), worst[-1] - 3))


def find_strays(surface: Surface, evidence: float = CONTAMINATION, doubtful: bool = True) -> np.ndarray:
    """Nothing, unless some points are beyond doubt. Then the doubtful ones go too, but never half of the cloud."""
    if not surface.usable or contamination(scores := stray_scores(surface)) <= evidence:
        return np.zeros(len(surface), bool)
    if not doubtful:
        return (scores > _CERTAIN) & (surface.spacings > 2 * surface.spacing)  # whatever is dense may be a real part
    # An attacker can make small groups look like foliage. Among strays, a loose one gets no benefit of the doubt.
    median = np.median(scores)
    spacing = float(np.median(surface.spacings[scores <= max(_DOUBTFUL, median)]))
    loose = part_shares(surface, spacing) <= _LARGEST_CRUMB
    return scores > np.maximum(np.where(loose, _CONCEIVABLE, _DOUBTFUL), median)


def may_be_strays(surface: Surface, points: np.ndarray) -> bool:
    return bool(stray_scores(surface)[points].mean() > _POSSIBLE)


@once_a_surface
def find_detached(surface: Surface) -> tuple[np.ndarray, np.ndarray]:
    """The points of small detached components: those sampled unlike the object, and those that could be its parts."""
    foreign, alike = np.zeros((2, len(surface)), bool)
    if not surface.usable:
        return foreign, alike
    labels = np.unique(find_components(surface), return_inverse=True)[1]
    sizes = np.bincount(labels)
    small = (sizes <= LARGEST_CLUSTER * len(surface))[labels]
    if not 0 < small.mean() <= 2 * LARGEST_CLUSTER:  # an object of many small parts has no main body
        return foreign, alike
    # A part of the object was sampled like the rest of it: as densely, and on as smooth a surface.
    spacing = np.bincount(labels, surface.spacings) / sizes / np.median(surface.spacings[~small])
    roughness = np.bincount(labels, surface.gaps) / sizes / spacing
    unlike = ((spacing < 0.8) | (spacing > 1.35) | (roughness > max(0.1, 1.1 * surface.gaps[~small].mean())))[labels]
    return small & unlike, small & ~unlike


def stray_select(points: AnyClouds, *, evidence: float = CONTAMINATION, doubtful: bool = True) -> Any:
    """The keep mask (B,N) without isolated points and clutter. A cloud that shows no `evidence` of any keeps all.

    A small network weighs each point's isolation, its distance from a surface, and the shape and density around it.
    `doubtful` points go too, since a classifier minds one stray more than a few lost points. Without them, only
    points go that are both sparse and nearly certain, which suits a scan that is to be kept.
    """
    form, evidence = read_clouds(points), check_real(evidence, "evidence")
    return form.per_point(select(lambda surface: find_strays(surface, evidence, doubtful), form.clouds))


def attached_select(points: AnyClouds) -> Any:
    """The keep mask (B,N) without small detached clusters that are denser, sparser or thicker than the object."""
    form = read_clouds(points)
    return form.per_point(select(lambda surface: find_detached(surface)[0], form.clouds))
