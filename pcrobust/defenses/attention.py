"""Gradient attention: how strongly each point bears on the model's loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pcrobust._adapter.classifier import Classifier, Model, Traced
from pcrobust._adapter.outputs import log_probabilities
from pcrobust._core.checks import Points, widen


def gradcam_point_attention(
    model: Model,
    points: Points,
    labels: Any = None,
    *,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> Any:
    """Attention (B,N): the mean over per-point layers of ‖∂CE/∂xᵢ‖ / ‖∂CE/∂X‖ (purification paper, eqs. 3 and 4).

    The layers are the input and every convolution or linear layer with one row for each input point. A model that
    ignores its input gives zeros. `labels` (B,) defaults to the model's predictions.
    """
    classifier, batch = Classifier.bind(model, points, channels_first, forward)
    if labels is not None:
        labels = torch.as_tensor(labels).flatten()
        if labels.is_floating_point() or len(labels) != len(batch.points):
            raise ValueError(
                f"labels must be {len(batch.points)} integers, one a cloud, got {len(labels)} of {labels.dtype}"
            )
    return batch.restore(attention(classifier, batch.points, labels=labels)[0].to(batch.points.dtype))


def attention(
    classifier: Classifier, points: Tensor, owners: Sequence[int] | None = None, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention (B,N), and the log-probabilities (B,classes) of the pass that gave it."""
    maps: list[Tensor] = []
    log_probs = []
    for chunk, chunk_owners in classifier.chunks(points, owners):
        done = sum(map(len, maps))
        with classifier.traced(chunk, chunk_owners) as traced:
            maps.append(traced_attention(traced, None if labels is None else labels[done : done + len(chunk)]))
            log_probs.append(log_probabilities(traced.scores.detach()[: len(chunk)]))
        classifier.count_pass(chunk_owners)
    return torch.cat(maps), torch.cat(log_probs).to(points.device)


def attention_if_any(classifier: Classifier, points: Tensor, owners: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`attention`, but zeros for a model that cannot be differentiated. Any other fault shows in the plain pass."""
    try:
        return attention(classifier, points, owners)
    except (ValueError, RuntimeError):
        return widen(points.new_zeros(points.shape[:2])), classifier.log_probs(list(points), owners)


def traced_attention(traced: Traced, labels: Tensor | None = None) -> Tensor:
    batch, count = traced.points.shape[:2]
    log_probs = log_probabilities(traced.scores[:batch])
    labels = log_probs.argmax(1) if labels is None else labels.to(log_probs.device).long().clone()
    if labels.min() < 0 or labels.max() >= log_probs.shape[1]:
        raise ValueError(f"labels must lie between 0 and {log_probs.shape[1] - 1}, got {labels.tolist()}")
    # This margin's gradient is the cross-entropy's divided by 1 − p, which the normalisation cancels. Unlike the
    # cross-entropy's, it does not round to zero when the model is sure.
    rivals = log_probs.scatter(1, labels[:, None], -1e30).logsumexp(1)
    margin = (rivals - log_probs.gather(1, labels[:, None])[:, 0]).sum()
    layers = [layer for layer in traced.trace.layers if layer.edge and traced.trace.count >= count]
    sources: list[Any] = [traced.points, *(layer.edge for layer in layers)]
    at_input, *at_layers = torch.autograd.grad(margin, sources, allow_unused=True) if margin.requires_grad else [None]
    if at_input is None and traced.trace.depends_on_points(traced.scores):
        raise ValueError(
            "this needs the model's gradient, but its scores are detached from the points; remove no_grad or detach "
            "from its forward, or use a method that only calls it, such as 'auto' or 'sor'"
        )
    shape = (traced.trace.batch, traced.trace.count, -1)
    gradients = [torch.zeros_like(traced.points) if at_input is None else at_input[..., :3]]
    for layer, gradient in zip(layers, at_layers):
        if gradient is not None:
            gradients.append((gradient if layer.axis is None else gradient.movedim(layer.axis, 1)).reshape(shape))
    norms = torch.stack([lengths(gradient[:batch, :count]).to(traced.points.device) for gradient in gradients])
    return unit(norms).mean(0)


def lengths(gradients: Tensor) -> Tensor:
    """Per-point norms. A model's own square root at distance zero gives NaN, which says nothing about the point."""
    return widen(gradients).square().sum(-1).sqrt().nan_to_num(0, 0)


def unit(scores: Tensor) -> Tensor:
    return torch.nn.functional.normalize(scores, dim=-1, eps=1e-30)
