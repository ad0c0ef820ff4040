"""Part segmentation, scored by instance mIoU as on ShapeNetPart."""

from typing import Any

import torch
from torch import Tensor

from pcrobust._core.clouds import Clouds
from pcrobust.data.batches import batches, check_labels, class_name, labels_of
from pcrobust.data.releases import SHAPENETPART_PARTS

_SHAPENET_CLASS_OF_PART = torch.repeat_interleave(torch.tensor(SHAPENETPART_PARTS))


def _present(labels: Tensor, width: int) -> Tensor:
    """How many points (B,width) of each cloud have each label."""
    return labels.new_zeros(len(labels), width + 1).scatter_add(1, labels + 1, torch.ones_like(labels))[:, 1:]


class Parts:
    """Which of a model's `width` parts each class of object has."""

    def __init__(self, data: Any, example: Clouds, width: int) -> None:
        self.width, self.of_class = width, dict[int, Tensor]()
        labels = labels_of(example, per_point=True).cpu()
        check_labels(labels, width)
        self.is_shapenet = width == 50 and len(_SHAPENET_CLASS_OF_PART[labels[labels >= 0]].unique()) == 1
        for clouds in () if self.is_shapenet or class_name(example) is None else batches(data, 256):
            check_labels(labels := labels_of(clouds, per_point=True).cpu(), width)
            for label, found in zip(labels_of(clouds).tolist(), _present(labels, width) > 0):
                self.of_class[label] = self.of_class.get(label, found) | found

    def _possible(self, clouds: Clouds, labels: Tensor) -> Tensor | None:
        if self.is_shapenet:
            return _SHAPENET_CLASS_OF_PART[labels.amax(1), None] == _SHAPENET_CLASS_OF_PART
        return torch.stack([self.of_class[label] for label in labels_of(clouds).tolist()]) if self.of_class else None

    def iou(self, log_probs: Tensor, clouds: Clouds) -> Tensor:
        """(B,): the mean IoU over the parts of each cloud's class, among which the model chooses.

        A part that is neither there nor predicted counts as 1. Without classes, such a part does not count.
        """
        check_labels(labels := labels_of(clouds, per_point=True).cpu(), self.width)
        possible = self._possible(clouds, labels)
        log_probs = log_probs if possible is None else log_probs.masked_fill(~possible[:, None], -torch.inf)
        predictions = log_probs.argmax(2).masked_fill((labels < 0) | log_probs.isnan().any(2), -1)
        both = _present(labels.masked_fill(predictions != labels, -1), self.width)
        either = _present(labels, self.width) + _present(predictions, self.width) - both
        counted = either > 0 if possible is None else possible
        return (torch.where(either > 0, both.double() / either, 1) * counted).sum(1) / counted.sum(1).clamp(min=1)
