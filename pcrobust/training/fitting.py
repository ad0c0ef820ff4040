"""Training any model, with the PSFT paper's schedule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pcrobust._adapter.conventions import discover
from pcrobust._adapter.modes import Model
from pcrobust._adapter.runner import Runner
from pcrobust._core.calls import dense
from pcrobust._core.checks import check_int, check_real
from pcrobust._core.seeds import resolve_seed, seeded_globals
from pcrobust._core.storage import PathLike
from pcrobust.data.batches import as_dataset, batches, class_names, unlabelled, with_labels_for
from pcrobust.repairs.restorer import Restorer
from pcrobust.training.augmentation import scale_and_shift
from pcrobust.training.checkpoint import Checkpoint
from pcrobust.training.epochs import Augmentation, History, Recipe, Run
from pcrobust.training.restoring import RestorerRun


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
    critic: Model | None = None,
    checkpoint: PathLike | None = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
    progress: bool = True,
    seed: int | None = None,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> History:
    """Train the parameters that require gradients with AdamW, on the model's own device. Returns a dict an epoch.

    Args:
        data: as for `evaluate`. A model that scores each point learns from a label for each.
        batch_size: of all processes together, under `torchrun`.
        warmup_epochs: a thirtieth of `epochs` by default, as in the paper.
        augment: a function of a channels-last batch, such as `wolfmix`, or `None`.
        select: train on the points that refocusing keeps, so that `defend(model, "refocus")` sees familiar clouds.
        mixed_precision: run the model in bfloat16.
        validation: more data, whose accuracy is recorded after each epoch.
        critic: for a `Restorer`, whose `data` needs no labels: a model that should answer the same for a restored
            cloud as for the clean one. It is not changed.
        checkpoint: a file that is replaced after each epoch. If it exists, training resumes from it exactly, or
            refuses it as another run's.
        callback: called with each epoch's record, which it may add to.
    """
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise TypeError("model must be an nn.Module with at least one parameter that requires gradients")
    if getattr(model, "is_defense", False) or torch.is_inference_mode_enabled():
        raise ValueError(
            "fit cannot train through a defense or under inference_mode; pass the model itself, with select=True"
        )
    if is_restorer := isinstance(model, Restorer):
        data = unlabelled(data)
    if (validation if is_restorer else critic) is not None:
        raise ValueError("critic only serves a Restorer, and validation only a model with labels")
    data, epochs = as_dataset(data), check_int(epochs, "epochs")
    validation = None if validation is None else as_dataset(validation)
    recipe = Recipe(
        epochs,
        check_int(batch_size, "batch_size"),
        check_real(lr, "lr"),
        check_real(weight_decay, "weight_decay"),
        check_int(epochs // 30 if warmup_epochs is None else warmup_epochs, "warmup_epochs", 0, epochs),
        check_real(label_smoothing, "label_smoothing", 0, 1),
        select,
        mixed_precision,
    )
    with seeded_globals(0):
        example = next(batches(data, 1))
    with _in_float32(model):
        classes, settings = len(class_names(data)), (recipe, resolve_seed(seed), augment)
        if is_restorer:
            judge = None if critic is None else discover(critic, example, channels_first, forward, classes=classes)
            run: Run = RestorerRun(judge, Runner(model, dense()), *settings, data, None)
        else:
            runner = discover(model, example, channels_first, forward, classes=classes)
            with torch.no_grad():
                output = runner.run(example)
            run = Run(runner, *settings, with_labels_for(output, data), with_labels_for(output, validation))
        record_file = None if checkpoint is None else Checkpoint(checkpoint, run)
        if record_file and record_file.path.exists():
            record_file.resume(any_seed=seed is None)

        from tqdm.auto import trange

        done, quiet = len(run.history), not progress or run.world.rank > 0
        with trange(done, epochs, initial=done, total=epochs, desc="fit", unit="epoch", disable=quiet) as bar:
            for _ in bar:
                record = (record_file or run).train_epoch()
                bar.set_postfix({name: value for name, value in record.items() if name != "epoch"})
                try:
                    if callback is not None:
                        callback(record)
                finally:  # a callback may stop the run by raising
                    if record_file:
                        record_file.save()
    return run.history


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Half precision rounds small updates away, and AdamW gives NaN in float16. The model gets its own back after."""
    tensors = [*model.parameters(), *model.buffers()]
    halves = [(tensor, tensor.dtype) for tensor in tensors if tensor.dtype in (torch.float16, torch.bfloat16)]
    halves = halves if any(tensor.requires_grad for tensor, _ in halves) else []
    for tensor, _ in halves:
        tensor.data, tensor.grad = tensor.data.float(), None
    try:
        yield
    finally:
        for tensor, dtype in halves:
            tensor.data, tensor.grad = tensor.data.to(dtype), None
