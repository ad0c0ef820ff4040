"""The epochs of `fit`."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcrobust._adapter.classifier import Classifier, in_mode
from pcrobust._adapter.outputs import log_probabilities, scores_of
from pcrobust._core import processes
from pcrobust._core.seeds import derive_seed, seeded_globals
from pcrobust._core.storage import digest
from pcrobust.data.batches import Labelled, batches, check_labels, length
from pcrobust.defenses.refocus import thin_by_influence
from pcrobust.training.augmentation import Mixture, unmixed

History = list[dict[str, float]]
Augmentation = Callable[[Tensor], Tensor | Mixture]

_FLOOR = 1e-6  # the learning rate at both ends of the schedule


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    warmup_epochs: int
    label_smoothing: float
    select: bool
    mixed_precision: bool

    def rate(self, epoch: int) -> float:
        """Linear warm-up, then a cosine, stepped by epoch."""
        if epoch < self.warmup_epochs:
            return _FLOOR + (self.lr - _FLOOR) * (epoch + 1) / (self.warmup_epochs + 1)
        progress = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
        return _FLOOR + (self.lr - _FLOOR) * (1 + math.cos(math.pi * progress)) / 2


class Inputs(NamedTuple):
    """Of one step: a `Mixture`, and the labels of the clouds that it was made from."""

    points: Tensor
    partners: Tensor
    shares: Tensor
    labels: Tensor


class Run:
    def __init__(
        self,
        classifier: Classifier,
        recipe: Recipe,
        seed: int,
        augment: Augmentation | None,
        data: Any,
        validation: Any,
    ) -> None:
        self.classifier, self.recipe, self.augment = classifier, recipe, augment
        self.data, self.validation = data, validation
        self.model, self.world = classifier.modules[0], processes.join()
        shared_seed = torch.tensor(derive_seed(seed))
        self.world.share_([shared_seed, *self.model.parameters(), *self.model.buffers()])
        self.seed = int(shared_seed)
        self.history: History = []
        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        decayed = {name for name, w in self.trained.items() if w.ndim > 1 and not re.search("token|_pos$", name)}
        self.optimizer = torch.optim.AdamW([
            {"params": [w for name, w in self.trained.items() if name in decayed], "weight_decay": recipe.weight_decay},
            {"params": [w for name, w in self.trained.items() if name not in decayed], "weight_decay": 0.0},
        ])  # fmt: skip

    def each_step(self, epoch: int, function: Callable[[Inputs], Any]) -> None:
        """An epoch's draws depend on its number alone, so resuming needs no stored generator."""
        with seeded_globals(derive_seed(self.seed, epoch)):
            for step, batch in enumerate(self._shares()):
                with seeded_globals(derive_seed(self.seed, epoch, step, self.world.rank)):
                    points = self.classifier.to_device(batch.stacked())
                    augmented = points if self.augment is None else self.augment(points)
                    function(
                        Inputs(*(augmented if isinstance(augmented, Mixture) else unmixed(augmented)), batch.labels)
                    )

    def _shares(self) -> Iterator[Labelled]:
        """This rank's part of each batch. Batch normalisation needs two clouds, so a smaller part is filled up."""
        clouds = length(self.data)
        for batch in batches(
            self.data, self.recipe.batch_size, None if clouds is None else torch.randperm(clouds).tolist()
        ):
            count, fewest = len(batch.labels), min(2, self.recipe.batch_size) * self.world.size
            rows = torch.arange(max(count, fewest))[self.world.rank :: self.world.size] % count
            yield Labelled(batch.stacked()[rows], batch.labels[rows])

    def train_epoch(self, watch: Callable[[Inputs], None] | None = None) -> dict[str, float]:
        epoch, totals = len(self.history), self.classifier.to_device(torch.zeros(3))  # loss, hits, clouds
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(epoch)

        def step(inputs: Inputs) -> None:
            if watch:
                watch(inputs)
            totals.add_(self._step(inputs))

        with in_mode([self.model], True), torch.enable_grad():
            self._hold_frozen_statistics()
            self.each_step(epoch, step)
        self.optimizer.zero_grad()
        self.world.sum_([totals])
        self.world.share_(self.model.buffers())
        loss, accuracy = (totals[:2] / totals[2]).tolist()
        if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in self.trained.values())):
            raise ValueError(f"training diverged in epoch {epoch + 1}; lower lr, and check the scale of the data")
        self.history.append({"epoch": epoch + 1, "lr": self.recipe.rate(epoch), "loss": loss, "accuracy": accuracy})
        if self.validation is not None:
            self.history[-1]["validation_accuracy"] = self._accuracy()
        return self.history[-1]

    def _hold_frozen_statistics(self) -> None:
        for part in self.model.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.affine and not part.weight.requires_grad:
                part.eval()

    def _scores(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, torch.bfloat16, self.recipe.mixed_precision):
            points = thin_by_influence(self.classifier, points) if self.recipe.select else points
            return log_probabilities(scores_of(self.classifier.invoke(points)[0]))

    def _step(self, inputs: Inputs) -> Tensor:
        scores = self._scores(inputs.points)
        check_labels(inputs.labels, scores.shape[1])
        labels = inputs.labels.to(scores.device)
        own = functional.one_hot(labels, scores.shape[1]).float()
        targets = own.lerp(own[inputs.partners], inputs.shares[:, None].float())
        loss = functional.cross_entropy(scores, targets, label_smoothing=self.recipe.label_smoothing)
        self.optimizer.zero_grad()
        (loss / self.world.size).backward()
        self.world.sum_(weight.grad for weight in self.trained.values() if weight.grad is not None)
        self.optimizer.step()
        hits = (scores.argmax(1) == labels).float().mean()
        return torch.stack([loss.detach().float(), hits, torch.ones_like(hits)]) * len(labels)

    def probe(self, points: Tensor) -> Tensor:
        """What a training step would compute for `points` on rank 0. It changes nothing."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with seeded_globals(0), in_mode([self.model], True), torch.no_grad():
            self._hold_frozen_statistics()
            scores = self._scores(points[torch.arange(8) % len(points)]).float()
            for buffer, before in buffers:
                buffer.copy_(before)
        self.world.share_([scores])
        return scores.cpu()

    def _accuracy(self) -> float:
        hits = []
        with seeded_globals(0):
            for clouds, labels in batches(self.validation, 256):
                predictions = self.classifier.log_probs(list(clouds), [0] * len(labels)).argmax(1)
                hits.append(predictions.cpu() == labels.cpu())
        return float(torch.cat(hits).float().mean())

    def validation_digest(self) -> list[str]:
        with seeded_globals(0):
            parts = () if self.validation is None else batches(self.validation, 256)
            return [digest({"points": torch.cat(list(clouds)), "labels": labels}) for clouds, labels in parts]
