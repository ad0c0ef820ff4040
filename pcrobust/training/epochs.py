"""The epochs of `fit`."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcrobust._adapter.modes import in_mode
from pcrobust._adapter.outputs import Output
from pcrobust._adapter.runner import Runner
from pcrobust._core import processes
from pcrobust._core.clouds import Clouds
from pcrobust._core.seeds import derive_seed, seeded_globals
from pcrobust._core.storage import digest
from pcrobust.data.batches import batches, check_labels, evened, labelled_scores, labels_of, length
from pcrobust.defenses.refocus import thin_by_influence
from pcrobust.geometry.following import columns_for, follow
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
    """Of one step. The fraction `shares` (B,) of each of the `clouds` came from the one numbered `partners` (B,)."""

    clouds: Clouds
    partners: Tensor
    shares: Tensor

    def tensors(self) -> dict[str, Tensor]:
        labels = {name: self.clouds.get(name) for name in self.clouds.attributes}
        return labels | {"points": self.clouds.points, "partners": self.partners, "shares": self.shares}


class Run:
    def __init__(
        self,
        runner: Runner,
        recipe: Recipe,
        seed: int,
        augment: Augmentation | None,
        data: Any,
        validation: Any,
    ) -> None:
        self.runner, self.recipe, self.augment = runner, recipe, augment
        self.data, self.validation = data, validation
        self.model, self.world = runner.modules[0], processes.join()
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
                    function(self._augmented(batch.to(self.runner.device)))

    def _augmented(self, clouds: Clouds) -> Inputs:
        given = columns_for(self.augment, clouds)
        augmented = given if self.augment is None else self.augment(given)
        points, partners, shares = augmented if isinstance(augmented, Mixture) else unmixed(augmented)
        return Inputs(follow(clouds, points, given.shape[2] > clouds.channels, "augment"), partners, shares)

    def _shares(self) -> Iterator[Clouds]:
        """This rank's part of each batch. Batch normalisation needs two clouds, so a smaller part is filled up."""
        clouds = length(self.data)
        for batch in batches(
            self.data, self.recipe.batch_size, None if clouds is None else torch.randperm(clouds).tolist()
        ):
            count, fewest = len(batch), min(2, self.recipe.batch_size) * self.world.size
            rows = torch.arange(max(count, fewest))[self.world.rank :: self.world.size] % count
            yield evened(batch).subset(rows.tolist())

    def train_epoch(self, watch: Callable[[Inputs], None] | None = None) -> dict[str, float]:
        epoch, totals = len(self.history), torch.zeros(3, device=self.runner.device)  # loss, hits, clouds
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

    def _output(self, clouds: Clouds) -> Output | Tensor:
        """The model's scores, or its own loss where it returns nothing else in training, as Pointcept's do."""
        with torch.autocast(clouds.points.device.type, torch.bfloat16, self.recipe.mixed_precision):
            clouds = thin_by_influence(self.runner, clouds) if self.recipe.select else clouds
            tree, given = self.runner.invoke(clouds)
        is_loss = isinstance(tree, Mapping) and list(tree) == ["loss"]
        return tree["loss"] if is_loss else labelled_scores(self.runner.read(tree, given, clouds))

    def loss_and_accuracy(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if isinstance(output := self._output(inputs.clouds), Tensor):
            return output, output * torch.nan
        scores, labels = output.log_probs, labels_of(output.clouds, output.is_per_point)
        check_labels(labels, scores.shape[-1])
        smoothing, accuracy = self.recipe.label_smoothing, _hits(scores, labels).float().mean()
        if output.is_per_point:
            return functional.cross_entropy(scores.mT, labels, ignore_index=-1, label_smoothing=smoothing), accuracy
        own = functional.one_hot(labels, scores.shape[1]).float()
        targets = own.lerp(own[inputs.partners], inputs.shares[:, None].float())
        return functional.cross_entropy(scores, targets, label_smoothing=smoothing), accuracy

    def _step(self, inputs: Inputs) -> Tensor:
        loss, accuracy = self.loss_and_accuracy(inputs)
        self.optimizer.zero_grad()
        (loss / self.world.size).backward()
        self.world.sum_(weight.grad for weight in self.trained.values() if weight.grad is not None)
        self.optimizer.step()
        return torch.stack([loss.float(), accuracy.float(), torch.ones_like(accuracy)]).detach() * len(inputs.clouds)

    def probe(self, clouds: Clouds) -> Tensor:
        """What a training step would compute for a few of `clouds` on rank 0. It changes nothing."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with seeded_globals(0), in_mode([self.model], True), torch.no_grad():
            self._hold_frozen_statistics()
            output = self._output(clouds.subset([place % len(clouds) for place in range(8)]))
            scores = (output if isinstance(output, Tensor) else output.cloud_log_probs).float()
            for buffer, before in buffers:
                buffer.copy_(before)
        self.world.share_([scores])
        return scores.cpu()

    def _accuracy(self) -> float:
        with seeded_globals(0), torch.no_grad():
            outputs = (labelled_scores(self.runner.run(clouds)) for clouds in batches(self.validation, 256))
            hits = [_hits(output.log_probs, labels_of(output.clouds, output.is_per_point)) for output in outputs]
        return float(torch.cat(hits).float().mean())

    def validation_digest(self) -> list[str]:
        with seeded_globals(0):
            parts = () if self.validation is None else batches(self.validation, 256)
            return [digest({**clouds.attributes, "points": clouds.points}) for clouds in parts]


def _hits(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores.argmax(-1) == labels)[labels >= 0]
