"""Training any classifier, with the PSFT paper's schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcrobust import _distributed
from pcrobust._adapter import Classifier, Model, in_mode
from pcrobust._checks import check_int, check_real
from pcrobust._outputs import log_probabilities, scores_of
from pcrobust._random import derive_seed, resolve_seed, seeded_globals
from pcrobust._storage import PathLike, atomic, load_checkpoint, reading, stamp, unstamp
from pcrobust.augmentation import Mixture, scale_and_shift, unmixed
from pcrobust.batches import Labelled, as_dataset, batches, check_labels, length
from pcrobust.refocus import thin_by_influence

History = list[dict[str, float]]
Augmentation = Callable[[Tensor], Tensor | Mixture]

_FLOOR = 1e-6  # the learning rate at both ends of the schedule


@dataclass(frozen=True)
class _Recipe:
    """What a resumed run must share with the one that wrote its checkpoint."""

    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    warmup_epochs: int
    label_smoothing: float
    augment: str
    select: bool
    clouds: int | None

    def rate(self, epoch: int) -> float:
        """Linear warm-up, then a cosine, stepped by epoch."""
        if epoch < self.warmup_epochs:
            return _FLOOR + (self.lr - _FLOOR) * (epoch + 1) / (self.warmup_epochs + 1)
        progress = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
        return _FLOOR + (self.lr - _FLOOR) * (1 + math.cos(math.pi * progress)) / 2


def fit(
    model: nn.Module,
    data: Any,
    *,
    epochs: int = 300,
    batch_size: int = 32,
    lr: float = 5e-4,
    weight_decay: float = 0.05,
    warmup_epochs: int | None = None,
    label_smoothing: float = 0.0,
    augment: Augmentation | None = scale_and_shift,
    select: bool = False,
    mixed_precision: bool = False,
    validation: Any = None,
    checkpoint: PathLike | None = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
    progress: bool = True,
    seed: int | None = None,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> History:
    """Train the parameters that require gradients with AdamW, on the model's own device. Returns a dict an epoch.

    Args:
        data: a Dataset or DataLoader of (points, label), or a pair (points, labels).
        batch_size: of all processes together, under `torchrun`.
        warmup_epochs: a thirtieth of `epochs` by default, as in the paper.
        augment: a function of a channels-last batch, such as `wolfmix`, or `None`.
        select: train on the points that refocusing keeps, so that `defend(model, "refocus")` sees familiar clouds.
        mixed_precision: run the model in bfloat16.
        validation: more data, whose accuracy is recorded after each epoch.
        checkpoint: a file that is replaced after each epoch. If it exists, training resumes from it exactly.
        callback: called with each epoch's record, which it may add to.
    """
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise TypeError("model must be an nn.Module with at least one parameter that requires gradients")
    if getattr(model, "is_defense", False) or torch.is_inference_mode_enabled():
        raise ValueError(
            "fit cannot train through a defense or under inference_mode; pass the model itself, with select=True"
        )
    data, epochs = as_dataset(data), check_int(epochs, "epochs")
    validation = None if validation is None else as_dataset(validation)
    recipe = _Recipe(
        epochs,
        check_int(batch_size, "batch_size"),
        check_real(lr, "lr"),
        check_real(weight_decay, "weight_decay"),
        check_int(epochs // 30 if warmup_epochs is None else warmup_epochs, "warmup_epochs", 0, epochs),
        check_real(label_smoothing, "label_smoothing", 0, 1),
        getattr(augment, "__name__", type(augment).__name__),
        select,
        length(data),
    )
    with seeded_globals(0):
        example = next(batches(data, 1)).clouds[0]
    classifier = Classifier.discover(model, example, channels_first, forward)
    run = _Run(classifier, recipe, resolve_seed(seed), augment, mixed_precision)
    if checkpoint is not None and Path(checkpoint).exists():
        run.resume(checkpoint)

    from tqdm.auto import trange

    done, quiet = len(run.history), not progress or run.world.rank > 0
    with trange(done, epochs, initial=done, total=epochs, desc="fit", unit="epoch", disable=quiet) as bar:
        for _ in bar:
            record = run.train_epoch(data)
            if validation is not None:
                record["validation_accuracy"] = run.accuracy(validation)
            bar.set_postfix({name: value for name, value in record.items() if name != "epoch"})
            try:
                if callback is not None:
                    callback(record)
            finally:  # a callback may stop the run by raising
                if checkpoint is not None and run.world.rank == 0:
                    run.save(checkpoint)
    return run.history


class _Run:
    def __init__(
        self, classifier: Classifier, recipe: _Recipe, seed: int, augment: Augmentation | None, mixed_precision: bool
    ) -> None:
        self.classifier, self.recipe, self.augment, self.mixed_precision = classifier, recipe, augment, mixed_precision
        self.model, self.world = classifier.modules[0], _distributed.join()
        shared_seed = torch.tensor(derive_seed(seed))
        self.world.share_([shared_seed, *self.model.parameters(), *self.model.buffers()])
        self.seed = int(shared_seed)
        self.history: History = []
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.weights = list(trained.values())
        exempt = {name for name, w in trained.items() if w.ndim < 2 or "token" in name or name.endswith("_pos")}
        self.optimizer = torch.optim.AdamW([
            {"params": [w for name, w in trained.items() if name not in exempt], "weight_decay": recipe.weight_decay},
            {"params": [w for name, w in trained.items() if name in exempt], "weight_decay": 0.0},
        ])  # fmt: skip

    def train_epoch(self, data: Any) -> dict[str, float]:
        epoch = len(self.history)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(epoch)
        totals = self.classifier.to_device(torch.zeros(3))  # loss, hits, clouds
        # An epoch's draws depend on its number alone, so resuming needs no stored generator.
        with seeded_globals(derive_seed(self.seed, epoch)), in_mode([self.model], True), torch.enable_grad():
            self._hold_frozen_statistics()
            for step, batch in enumerate(self._shares(data)):
                with seeded_globals(derive_seed(self.seed, epoch, step, self.world.rank)):
                    totals += self._step(batch)
        self.optimizer.zero_grad()
        self.world.sum_([totals])
        self.world.share_(self.model.buffers())
        loss, accuracy = (totals[:2] / totals[2]).tolist()
        if not math.isfinite(loss):
            raise ValueError(f"the loss became {loss} in epoch {epoch + 1}; lower lr, and check the scale of the data")
        self.history.append({"epoch": epoch + 1, "lr": self.recipe.rate(epoch), "loss": loss, "accuracy": accuracy})
        return self.history[-1]

    def _hold_frozen_statistics(self) -> None:
        for part in self.model.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.affine and not part.weight.requires_grad:
                part.eval()

    def _shares(self, data: Any) -> Iterator[Labelled]:
        """This rank's part of each batch. Batch normalisation needs two clouds, so a smaller part is filled up."""
        order = None if self.recipe.clouds is None else torch.randperm(self.recipe.clouds).tolist()
        for batch in batches(data, self.recipe.batch_size, order):
            count, fewest = len(batch.labels), min(2, self.recipe.batch_size) * self.world.size
            rows = torch.arange(max(count, fewest))[self.world.rank :: self.world.size] % count
            yield Labelled(batch.stacked()[rows], batch.labels[rows])

    def _step(self, batch: Labelled) -> Tensor:
        points = self.classifier.to_device(batch.stacked())
        augmented = points if self.augment is None else self.augment(points)
        points, partners, shares = augmented if isinstance(augmented, Mixture) else unmixed(augmented)
        with torch.autocast(points.device.type, torch.bfloat16, self.mixed_precision):
            if self.recipe.select:
                points = thin_by_influence(self.classifier, points)
            scores = scores_of(self.classifier.invoke(points)[0])
        check_labels(batch.labels, scores.shape[1])
        labels = batch.labels.to(scores.device)
        own = functional.one_hot(labels, scores.shape[1]).float()
        targets = own.lerp(own[partners], shares[:, None].float())
        # A PSFT model hands over the scores of a selector that is trained beside it.
        auxiliary = [s for part in self.model.modules() for s in getattr(part, "pop_auxiliary_scores", list)()]
        smoothing = self.recipe.label_smoothing
        losses = [
            functional.cross_entropy(log_probabilities(s), targets, label_smoothing=smoothing)
            for s in (scores, *auxiliary)
        ]
        self.optimizer.zero_grad()
        (torch.stack(losses).sum() / self.world.size).backward()
        self.world.sum_(weight.grad for weight in self.weights if weight.grad is not None)
        self.optimizer.step()
        hits = (scores.argmax(1) == labels).float().mean()
        return torch.stack([losses[0].detach().float(), hits, torch.ones_like(hits)]) * len(labels)

    def accuracy(self, data: Any) -> float:
        hits = []
        for clouds, labels in batches(data, 256):
            predictions = self.classifier.log_probs(list(clouds), [0] * len(labels)).argmax(1)
            hits.append(predictions.cpu() == labels.cpu())
        return float(torch.cat(hits).float().mean())

    def save(self, path: PathLike) -> None:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        history = [{name: float(value) for name, value in record.items()} for record in self.history]
        content = {"recipe": asdict(self.recipe), "seed": self.seed, "history": history, **state}
        with atomic(path) as partial:
            torch.save(stamp("checkpoint", content), partial)

    def resume(self, path: PathLike) -> None:
        stored = load_checkpoint(path)
        with reading(path, "a checkpoint of this run", "Pass another checkpoint path to start afresh"):
            stored = unstamp("checkpoint", stored)
            changed = {name: value for name, value in stored["recipe"].items() if getattr(self.recipe, name) != value}
            if changed:
                raise ValueError(f"it was written with {changed}")
            self.model.load_state_dict(stored["model"])
            self.optimizer.load_state_dict(stored["optimizer"])
        self.seed, self.history = stored["seed"], stored["history"]
