"""What models return: finding the class scores in it, and putting it together again."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcrobust._core.checks import widen
from pcrobust._core.nested import map_nested

_SCORE_KEYS = ("logits", "logit", "log_probs", "logprobs", "cls_logits", "scores", "pred", "probs", "output", "out")


def _score_key(fields: Mapping[Any, Any]) -> Any:
    tensors = [key for key, value in fields.items() if isinstance(value, Tensor) and value.is_floating_point()]
    named = [key for wanted in _SCORE_KEYS for key in tensors if str(key).lower() == wanted]
    matrices = [key for key in tensors if fields[key].ndim == 2]
    if not named and len(matrices) != 1:
        raise ValueError(
            f"cannot tell which of the model's outputs {list(fields)} holds the class scores; "
            "pass forward=lambda model, points: model(points)[key]"
        )
    return (named or matrices)[0]


def scores_of(output: Any) -> Tensor:
    """The class scores: alone, first in a tuple, or in a dict or dataclass."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, tuple | list) and output:
        return scores_of(output[0])
    if isinstance(output, Mapping) or dataclasses.is_dataclass(output):
        fields = output if isinstance(output, Mapping) else vars(output)
        return fields[_score_key(fields)]
    raise TypeError(
        f"the model must return class scores as a tensor, first in a tuple or in a dict, not {type(output).__name__}; "
        "adapt it with forward=lambda model, points: ..."
    )


def with_scores(output: Any, scores: Tensor) -> Any:
    old = scores_of(output)
    return map_nested(lambda leaf: scores if leaf is old else leaf, output)


def _are_probabilities(scores: Tensor) -> Tensor:
    tolerance = max(1e-3, 2 * torch.finfo(scores.dtype).eps)
    return (scores >= 0).all(-1, keepdim=True) & ((widen(scores).sum(-1, keepdim=True) - 1).abs() < tolerance)


def log_probabilities(scores: Tensor) -> Tensor:
    """From logits, log-probabilities or probabilities."""
    wide = widen(scores)
    return torch.where(_are_probabilities(scores), wide.clamp(min=1e-30).log(), wide).log_softmax(-1)


def in_convention(log_probs: Tensor, like: Tensor) -> Tensor:
    """Undo `log_probabilities`. Logits keep the offset of `like`, which is zero if it holds log-probabilities."""
    wide = widen(like)
    return torch.where(_are_probabilities(like), log_probs.exp(), log_probs + wide.logsumexp(-1, True)).to(like.dtype)


class Answer(NamedTuple):
    """One cloud's row in the output of one call."""

    output: Any
    row: int

    @property
    def scores(self) -> Tensor:
        return scores_of(self.output)[self.row]


def stack_scores(answers: Sequence[Answer]) -> Tensor:
    return torch.stack([answer.scores for answer in answers])


def merge(answers: Sequence[Answer]) -> Any:
    """One output in the model's own structure, with a row for each answer."""
    sizes = [len(scores_of(answer.output)) for answer in answers]

    def gather(*leaves: Any) -> Any:
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (size,) for leaf, size in zip(leaves, sizes)):
            return leaves[0]
        rows = [leaf[answer.row] for leaf, answer in zip(leaves, answers)]
        # Per-point outputs differ in length once points are removed. They are padded as clouds are, by repeats.
        for axis, length in enumerate(map(max, zip(*(row.shape for row in rows)))):
            if any(row.shape[axis] != length for row in rows):
                places = torch.arange(length, device=rows[0].device)
                rows = [row.index_select(axis, places % row.shape[axis]) for row in rows]
        return torch.stack(rows)

    return map_nested(gather, *(answer.output for answer in answers))


def without_batch(output: Any) -> Any:
    return map_nested(lambda leaf: leaf[0] if isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) else leaf, output)
