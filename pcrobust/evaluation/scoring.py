"""Scoring one batch of an evaluation, and keeping the counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pcrobust._adapter.classifier import Classifier, repeatable
from pcrobust._core.seeds import derive_seed
from pcrobust._core.storage import digest
from pcrobust.data.batches import Labelled, check_labels
from pcrobust.evaluation.suites import Suite, apply


@dataclass
class Tally:
    """Whole counts, so that neither the number of processes nor an interruption can change a figure."""

    errors: Tensor
    scored: Tensor
    products: Tensor
    inputs: list[int] = field(default_factory=list)  # a digest of each batch, where a checkpoint needs them
    sketch: Tensor = field(default_factory=lambda: torch.zeros(0))  # of the first batch's scores

    @classmethod
    def empty(cls, models: int, conditions: int) -> "Tally":
        shapes = (models, conditions, 6), (conditions, 6), (models * conditions,) * 2
        errors, scored, products = (torch.zeros(shape, dtype=torch.long) for shape in shapes)
        return cls(errors, scored, products)

    @property
    def clouds(self) -> int:
        return int(self.scored[0, 0])

    def counts(self) -> dict[str, Tensor]:
        return {"errors": self.errors, "scored": self.scored, "products": self.products}

    def add(self, other: "Tally") -> None:
        for own, more in zip(self.counts().values(), other.counts().values()):
            own += more
        self.inputs += other.inputs
        self.sketch = self.sketch if self.sketch.numel() else other.sketch

    def lists(self) -> dict[str, Any]:
        return {name: counts.tolist() for name, counts in self.counts().items()}


@dataclass
class Scorer:
    classifiers: list[Classifier]
    suite: Suite
    preprocess: Callable[[Tensor], Any] | None
    class_order: Tensor | None
    is_recorded: bool

    def inputs(self, name: str, clouds: Sequence[Tensor], levels: Tensor, indices: Sequence[int]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for severity in levels.unique().tolist():
            rows = (levels == severity).nonzero()[:, 0].tolist()
            found.update(
                zip(rows, self.suite.inputs(name, severity, [clouds[r] for r in rows], [indices[r] for r in rows]))
            )
        # Benchmark files store added points last, which no model may be allowed to exploit.
        inputs = [
            found[row].index_select(0, torch.randperm(len(found[row])).to(found[row].device))
            for row in range(len(clouds))
        ]
        return inputs if self.preprocess is None else apply(self.preprocess, inputs, "preprocess")

    def predict(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        known = log_probs.shape[1]
        if self.class_order is not None and len(self.class_order) != known:
            raise ValueError(f"classes lists {len(self.class_order)} classes, but the model scores {known}")
        if self.class_order is None:
            check_labels(labels, known)
        predictions = log_probs.argmax(1) if self.class_order is None else self.class_order[log_probs.argmax(1)]
        return predictions.masked_fill(log_probs.isnan().any(1), -1)

    def score(self, batch: Labelled, start: int, indices: list[int], only_inputs: bool = False) -> Tally:
        tally = Tally.empty(len(self.classifiers), len(self.suite.conditions))
        wrong = torch.zeros(len(indices), *tally.errors.shape[:2], dtype=torch.long)
        clouds, labels, sketch = list(batch.clouds), batch.labels.cpu(), torch.zeros(wrong.shape)
        chain = digest({f"{self.class_order}": labels})
        for column, name in enumerate(self.suite.conditions):
            for levels in self.suite.levels(name, start + torch.arange(len(indices))):
                with repeatable(derive_seed(self.suite.seed, start, int(levels[0]), *name.encode())):
                    inputs = self.inputs(name, clouds, levels, indices)
                chain = digest({chain: torch.cat(inputs), "levels": levels}) if self.is_recorded else chain
                if only_inputs:
                    continue
                tally.scored[column] += levels.bincount(minlength=6)
                for row, classifier in enumerate(self.classifiers):
                    log_probs = classifier.log_probs(inputs, [0] * len(inputs)).cpu()
                    missed = self.predict(log_probs, labels) != labels
                    wrong[:, row, column] += missed
                    tally.errors[row, column] += levels[missed].bincount(minlength=6)
                    sketch[:, row, column] += _sketch(log_probs)
        tally.products += wrong.flatten(1).T @ wrong.flatten(1)
        tally.inputs, tally.sketch = [int(chain[:12], 16)], sketch
        return tally


def _sketch(log_probs: Tensor) -> Tensor:
    """One number a cloud, which moves with any of its scores."""
    return log_probs.float().nan_to_num().clamp(min=-100) @ torch.arange(log_probs.shape[1]).cos()
