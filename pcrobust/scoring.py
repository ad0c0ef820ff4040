"""Scoring one batch of an evaluation, and keeping the counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pcrobust._adapter import Classifier, repeatable
from pcrobust._random import derive_seed
from pcrobust._storage import PathLike, load_json, save_json
from pcrobust.batches import Labelled, check_labels
from pcrobust.suites import Suite, apply


@dataclass
class Tally:
    """Whole counts, so that neither the number of processes nor an interruption can change a figure."""

    errors: Tensor
    scored: Tensor
    products: Tensor

    @classmethod
    def empty(cls, models: int, conditions: int) -> "Tally":
        shapes = (models, conditions, 6), (conditions, 6), (models * conditions,) * 2
        return cls(*(torch.zeros(shape, dtype=torch.long) for shape in shapes))

    @property
    def clouds(self) -> int:
        return int(self.scored[0, 0])

    def add(self, other: "Tally") -> None:
        for own, more in zip(vars(self).values(), vars(other).values()):
            own += more

    def lists(self) -> dict[str, Any]:
        return {name: counts.tolist() for name, counts in vars(self).items()}

    def save(self, path: PathLike, identity: str) -> None:
        save_json(path, "evaluation", {"identity": identity, **self.lists()})

    @classmethod
    def load(cls, path: PathLike, identity: str) -> "Tally":
        stored = load_json(path, "evaluation")
        if stored.pop("identity") != identity:
            raise ValueError(
                f"{path} records other models, data or settings; pass another checkpoint path, or delete it"
            )
        return cls(**{name: torch.tensor(counts) for name, counts in stored.items()})


@dataclass
class Scorer:
    classifiers: list[Classifier]
    suite: Suite
    preprocess: Callable[[Tensor], Any] | None
    class_order: Tensor | None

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

    def predict(self, classifier: Classifier, inputs: list[Tensor], labels: Tensor) -> Tensor:
        log_probs = classifier.log_probs(inputs, [0] * len(inputs)).cpu()
        known = log_probs.shape[1]
        if self.class_order is not None and len(self.class_order) != known:
            raise ValueError(f"classes lists {len(self.class_order)} classes, but the model scores {known}")
        if self.class_order is None:
            check_labels(labels, known)
        predictions = log_probs.argmax(1) if self.class_order is None else self.class_order[log_probs.argmax(1)]
        return predictions.masked_fill(log_probs.isnan().any(1), -1)

    def score(self, batch: Labelled, start: int, indices: list[int], tally: Tally) -> None:
        wrong = torch.zeros(len(indices), *tally.errors.shape[:2], dtype=torch.long)
        clouds, labels = list(batch.clouds), batch.labels.cpu()
        for column, name in enumerate(self.suite.conditions):
            for levels in self.suite.levels(name, start + torch.arange(len(indices))):
                with repeatable(derive_seed(self.suite.seed, start, int(levels[0]), *name.encode())):
                    inputs = self.inputs(name, clouds, levels, indices)
                tally.scored[column] += levels.bincount(minlength=6)
                for row, classifier in enumerate(self.classifiers):
                    missed = self.predict(classifier, inputs, labels) != labels
                    wrong[:, row, column] += missed
                    tally.errors[row, column] += levels[missed].bincount(minlength=6)
        tally.products += wrong.flatten(1).T @ wrong.flatten(1)
