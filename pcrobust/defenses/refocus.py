"""Refocusing (Levi and Gilboa 2025), the point selection of PSFT: drop the points that dominate the pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcrobust._adapter.classifier import Classifier, Model, Traced
from pcrobust._adapter.tracing import Pooling
from pcrobust._core.checks import Points, as_tensor, check_choice, check_int, widen
from pcrobust.defenses.attention import lengths, traced_attention
from pcrobust.geometry.masks import keep_first
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.ordering import refine, shuffled_order, take

_FEWEST_KEPT = 32  # a usual neighbourhood or patch


def point_influence(features: Points) -> Any:
    """Max-pool votes (B,N) from features (B,N,channels): each channel votes for its highest point (PSFT, eq. 1).

    Points that tie share the vote, and a constant channel casts none.

    >>> point_influence(torch.tensor([[1.0, 0, 5], [0, 2, 5], [0, 2, 5]])).tolist()
    [1.0, 0.5, 0.5]
    """
    values = as_tensor(features, "features").detach()
    if values.ndim not in (2, 3) or values.numel() == 0:
        raise ValueError(f"features must be a non-empty (B, N, channels) or (N, channels), got {tuple(values.shape)}")
    values = values if values.is_floating_point() else values.double()
    votes = _votes(values if values.ndim == 3 else values[None]).view(values.shape[:-1]).to(values.dtype)
    return votes if isinstance(features, Tensor) else votes.numpy()


def _votes(features: Tensor) -> Tensor:
    top = features.amax(1, keepdim=True)
    if top.isnan().any():
        cloud = int(top.isnan().flatten(1).any(1).nonzero()[0])
        raise ValueError(f"features: cloud {cloud} holds NaN; check the model's weights and the scale of its input")
    wins = widen(torch.empty_like(features))
    torch.eq(features, top, out=wins)
    winners = wins.sum(1, keepdim=True)
    return wins.mul_((winners < features.shape[1]) / winners).sum(-1)


def normalized_entropy(scores: Points) -> Any:
    """The entropy (B,) of non-negative `scores` (B,N) over log N: 1 if they are even, 0 if one point has them all.

    >>> normalized_entropy(torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]])).tolist()
    [0.5, 1.0]
    """
    values = as_tensor(scores, "scores")
    if values.ndim not in (1, 2) or values.numel() == 0 or not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"scores must be finite, non-negative and of shape (B, N) or (N,), got {tuple(values.shape)}")
    total = values.double().sum(-1, keepdim=True)
    entropy = torch.special.entr(values / total).sum(-1) / math.log(max(values.shape[-1], 2))
    entropy = torch.where(values.amax(-1) == values.amin(-1), 1.0, entropy.clamp(max=1))
    entropy = entropy.to(values.dtype if values.is_floating_point() else torch.float64)
    return entropy if isinstance(scores, Tensor) else entropy.numpy()


def refocus_select(
    model: Model,
    points: Points,
    *,
    keep: str | int = "entropy",
    layer: nn.Module | str | None = None,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> Any:
    """The keep mask (B,N) of the points with the least influence on the model's pooling.

    Args:
        model: any classifier. Its pooling is found by watching one pass.
        points: in the model's layout.
        keep: `"entropy"` keeps H·N points, as the authors' code does, and no fewer than 32. `"paper"` keeps
            (1 − H)·N, as PSFT's eq. 5 is printed, which costs accuracy. An integer keeps that many.
        layer: a submodule, or its name, whose output should vote instead.
    """
    check_keep(keep)
    classifier, batch = Classifier.bind(model, points, channels_first, forward)
    scores = influence(classifier, batch.points, layer=layer).scores
    return batch.restore(least_influential(batch.points, scores, keep))


def check_keep(keep: str | int) -> None:
    if isinstance(keep, str):
        check_choice(keep, "keep", ("entropy", "paper"))
    else:
        check_int(keep, "keep")


def least_influential(points: Tensor, scores: Tensor, keep: str | int) -> Tensor:
    count = points.shape[1]
    if not isinstance(keep, str):
        return keep_first(influence_order(points, scores), keep)
    entropy = normalized_entropy(scores.double())
    counts = (entropy * count + 1e-6).floor().clamp(min=_FEWEST_KEPT) if keep == "entropy" else (1 - entropy) * count
    return keep_first(influence_order(points, scores), counts.round())


def influence_order(points: Tensor, scores: Tensor) -> Tensor:
    """Ascending influence. Most points get no vote: among equals, isolated points come last, and the rest are drawn.

    Ranking all of them by isolation would keep clumps, and a coordinate would slice off a side.
    """
    order = shuffled_order(points, seed=0)
    if points.shape[1] > 1:
        isolation = nearest(points[..., :3], min(3, points.shape[1] - 1)).distances.sum(-1)
        order = refine(order, isolation.clamp(min=2 * isolation.median(1, keepdim=True).values))
    return refine(order, scores)


def thin_by_influence(classifier: Classifier, points: Tensor, layer: nn.Module | None = None) -> Tensor:
    """Selection as it is trained: one count for the whole batch, drawn between half of the points and all."""
    count = points.shape[1]
    order = influence_order(points, influence(classifier, points, [0] * len(points), layer).scores)
    return take(points, order[:, : int(torch.randint(-(-count // 2), count + 1, ()))])


class Influence(NamedTuple):
    scores: Tensor
    route: str


def influence(
    classifier: Classifier, points: Tensor, owners: Sequence[int] | None = None, layer: nn.Module | str | None = None
) -> Influence:
    """Each point's influence (B,N), by the best route that the model offers."""
    parts = []
    for chunk, chunk_owners in classifier.chunks(points, owners):
        if layer is not None:
            parts.append(_layer_influence(classifier, chunk, chunk_owners, layer))
        else:
            with classifier.traced(chunk, chunk_owners) as traced:
                parts.append(_pooled_influence(traced, traced.trace.poolings_behind(traced.scores)))
        if not parts[-1].route.endswith("votes"):
            classifier.count_pass(chunk_owners)
    return Influence(torch.cat([part.scores for part in parts]).to(points.device), parts[0].route)


def _pooled_influence(traced: Traced, poolings: list[Pooling]) -> Influence:
    batch, count = traced.points.shape[:2]
    if poolings and all(pooling.pointwise for pooling in poolings) and traced.trace.count >= count:
        votes = [_votes(pooling.features[:batch, :count]) for pooling in poolings if pooling.features is not None]
        return Influence(torch.stack(votes).sum(0), "max-pool votes")
    linked: list[Any] = [pooling for pooling in poolings if pooling.edge and pooling.features is not None]
    if not linked:
        return Influence(traced_attention(traced), "attention, since no max pool feeds the head")
    ones = [pooling.features.new_ones(pooling.shape) for pooling in linked]
    (gradient,) = torch.autograd.grad([pooling.edge for pooling in linked], traced.points, ones)
    return Influence(lengths(gradient[..., :3]), "gradient of the winning patch activations")


def _layer_influence(
    classifier: Classifier, points: Tensor, owners: Sequence[int], layer: nn.Module | str
) -> Influence:
    batch, count = points.shape[:2]
    with classifier.traced(points, owners, layer) as traced:
        assert traced.features is not None
        if traced.features.shape[1] == traced.trace.count >= count:
            return Influence(_votes(traced.features.detach()[:batch, :count]), "the given layer's votes")
        (gradient,) = torch.autograd.grad(traced.features.amax(1).sum(), traced.points)
        return Influence(lengths(gradient[..., :3]), "gradient of the given layer's winning activations")
