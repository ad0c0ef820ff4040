"""PointCVaR (Li et al. 2024): delete the points of highest risk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pcrobust._adapter.classifier import Classifier, Model
from pcrobust._core.checks import Points, check_int, check_real
from pcrobust._core.seeds import resolve_seed
from pcrobust.defenses.attention import attention, unit
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.ordering import canonical_order, take

_NOISE = 0.05
_NEIGHBORS = 20
_TRACKED_TENSORS = 3  # the authors sum this many unit gradient maps, where attention is their mean


def cvar_select(
    model: Model,
    points: Points,
    *,
    drop: float = 0.08,
    steps: int = 1,
    copies: int = 5,
    seed: int | None = 0,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> Any:
    """The keep mask (B,N) of PointCVaR. Risk is attention, averaged over noisy copies, plus isolation.

    Args:
        drop: the fraction of points to delete.
        steps: rounds over which they are deleted, with the risk found anew in each. The authors' multistep variant is
            `drop=0.05, steps=10, copies=3`.
        copies: noisy copies a round. With 1 there is no noise.
    """
    check_cvar(drop, steps, copies)
    classifier, batch = Classifier.bind(model, points, channels_first, forward)
    return batch.restore(lowest_risk(classifier, batch.points, None, drop, steps, copies, resolve_seed(seed))[0])


def check_cvar(drop: float, steps: int, copies: int) -> None:
    check_real(drop, "drop", 0, 1)
    check_int(steps, "steps", 1, 1000)
    check_int(copies, "copies", 1, 1000)


def lowest_risk(
    classifier: Classifier,
    points: Tensor,
    owners: Sequence[int] | None,
    drop: float,
    steps: int,
    copies: int,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The keep mask, and each point's risk when it was last assessed."""
    generator = torch.Generator().manual_seed(seed)
    points, alive = points.detach(), canonical_order(points)
    labels = classifier.log_probs(list(points), owners).argmax(1)
    risks = torch.zeros(alive.shape, device=points.device)
    a_round = int(drop * points.shape[1]) // steps + (drop > 0)
    for _ in range(steps):
        clouds, count = take(points, alive), alive.shape[1]
        xyz = clouds[..., :3]
        risk = unit(nearest(xyz, min(_NEIGHBORS, count), xyz).distances.mean(-1)).float()
        for _ in range(copies):
            noisy = clouds.clone()
            noisy[..., :3] += (torch.rand(count, 3, generator=generator) * 2 - 1).to(xyz) * _NOISE * (copies > 1)
            risk += attention(classifier, noisy, owners, labels)[0] * _TRACKED_TENSORS / copies
        risks.scatter_(1, alive, risk)
        alive = alive.gather(1, risk.argsort(stable=True)[:, : max(1, count - a_round)].sort().values)
    return torch.zeros_like(risks, dtype=torch.bool).scatter_(1, alive, True), risks
