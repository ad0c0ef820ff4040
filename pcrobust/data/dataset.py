"""What our data sets have in common."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor
from torch.utils.data import Dataset


class CloudDataset(Dataset[tuple[Any, ...]]):
    """Its items are `(points, label)`, or `(points, label, parts)` with a part for each point."""

    labels: Tensor
    classes: Sequence[str] | None = None
    gives_parts = False

    def __len__(self) -> int:
        return len(self.labels)

    def with_parts(self) -> Self:
        other = copy.copy(self)
        other.gives_parts = True
        return other
