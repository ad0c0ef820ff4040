"""Universal attacks: one trigger, optimised to fool a model on most clouds."""

import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._adapter.conventions import discover
from pcrobust._adapter.modes import Model, check_model, unwrap
from pcrobust._adapter.runner import Runner
from pcrobust._core.checks import check_choice, check_int, check_real
from pcrobust._core.clouds import Clouds
from pcrobust._core.seeds import resolve_seed, seeded_globals
from pcrobust.attacks.trigger_shapes import SHAPES, Shape, make_shape
from pcrobust.attacks.triggers import Trigger
from pcrobust.data.batches import (
    as_dataset,
    batches,
    check_labels,
    class_names,
    evened,
    labelled_scores,
    labels_of,
    length,
    with_labels_for,
)

_RESTARTS = 24  # where a compact trigger starts matters more than how it moves, so several places are tried


class _Objective:
    """The attacker's view of the model: a loss to raise, on a fresh batch at each step."""

    def __init__(self, runner: Runner, shape: Shape, clouds: Clouds, batch_size: int, seed: int) -> None:
        self.runner, self.shape, self.clouds = runner, shape, clouds
        self.batch_size, self.generator = batch_size, torch.Generator().manual_seed(seed)
        xyz = clouds.xyz
        self.centre = xyz.mean(1).median(0).values
        self.scale = (xyz - self.centre).norm(dim=-1).amax(1).median()
        self.moved = False

    def trigger(self, free: Tensor) -> Trigger:
        unit = self.shape.trigger(free.to(self.centre))
        return Trigger(
            unit.points * self.scale + self.centre, None if unit.shifts is None else unit.shifts * self.scale
        )

    def margins(self, free: Tensor, rows: Tensor) -> Tensor:
        """By how much the best wrong class leads, on average over the points where each has a class."""
        clouds = self.clouds.subset(rows.tolist())
        attacked = clouds.with_points(self.trigger(free)(clouds.points))
        # Shuffled as in `evaluate`, since a model may favour the points that come first.
        order = torch.from_numpy(np.random.default_rng(0).permutation(attacked.size)).to(clouds.points.device)
        output = labelled_scores(self.runner.run(attacked.take(order.expand_as(attacked.rows))))
        log_probs, labels = output.log_probs, labels_of(output.clouds, output.is_per_point)
        check_labels(labels, log_probs.shape[-1])
        own = labels.clamp(min=0)[..., None]
        return output.per_cloud(log_probs.scatter(-1, own, -1e30).amax(-1) - log_probs.gather(-1, own)[..., 0])

    def value(self, free: Tensor, count: int) -> float:
        """A smooth fooling rate on the first `count` clouds."""
        with torch.no_grad():
            return float(self.margins(free, torch.arange(min(count, len(self.clouds)))).sigmoid().mean())

    def gradient(self, free: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        free = free.detach().requires_grad_()
        total = loss(self.margins(free, torch.randperm(len(self.clouds), generator=self.generator)[: self.batch_size]))
        gradient = torch.autograd.grad(total.mean(), free, allow_unused=True)[0] if total.requires_grad else None
        gradient = torch.zeros_like(free) if gradient is None else gradient.nan_to_num(0, 0, 0)
        self.moved |= bool(gradient.any())
        return gradient


def _soft_hinge(margins: Tensor) -> Tensor:
    """Like cross-entropy while a cloud is right, but it stops paying for clouds that are already fooled."""
    return torch.nn.functional.logsigmoid(margins)


def _fgsm(objective: _Objective, free: Tensor, steps: int) -> Iterator[Tensor]:
    """The paper's iterated sign step of 0.007 on the mean gradient."""
    for _ in range(steps):
        yield (free := objective.shape.project(free + 0.007 * objective.gradient(free, _soft_hinge).sign()))


def _pgd(objective: _Objective, free: Tensor, steps: int) -> Iterator[Tensor]:
    for step in range(steps):
        size = objective.shape.reach / 2 * (1 - step / steps)
        yield (free := objective.shape.project(free + size * objective.gradient(free, _soft_hinge).sign()))


def _apgd(objective: _Objective, free: Tensor, steps: int) -> Iterator[Tensor]:
    """Auto-PGD (Croce and Hein 2020): momentum, and a step that halves, from the best point, when progress stalls."""
    project, size, previous = objective.shape.project, objective.shape.reach, free
    best, best_value = free, objective.value(free, 4 * objective.batch_size)
    period, check_at = 0.22, 0.22
    for step in range(1, steps + 1):
        target = project(free + size * objective.gradient(free, _soft_hinge).sign())
        free, previous = project(free + 0.75 * (target - free) + 0.25 * (free - previous)), free
        if step >= check_at * steps:
            value, period = objective.value(free, 4 * objective.batch_size), max(period - 0.03, 0.06)
            # Batches are noisy, so a small gain counts as a stall.
            size, check_at = size / (1 if value > best_value + 0.05 and check_at < 0.5 else 2), check_at + period
            best, best_value = (free, value) if value > best_value else (best, best_value)
            free = previous = best
        yield free


def _cw(objective: _Objective, free: Tensor, steps: int) -> Iterator[Tensor]:
    """Carlini and Wagner's margin with Adam. The shape bounds the trigger, so there is no distance weight to search."""
    free = free.clone()
    adam = torch.optim.Adam([free], maximize=True)
    for step in range(steps):
        adam.param_groups[0]["lr"] = objective.shape.reach / 2 * (1 - step / steps)
        free.grad = objective.gradient(free, lambda margins: margins.clamp(max=1))
        adam.step()
        yield free.copy_(objective.shape.project(free)).clone()


_OPTIMIZERS = {"fgsm": _fgsm, "pgd": _pgd, "apgd": _apgd, "cw": _cw}


def universal_attack(
    model: Model,
    data: Any,
    *,
    optimizer: str = "apgd",
    shape: str = "scattered",
    budget: int = 102,
    radius: float | None = None,
    clusters: int | None = None,
    steps: int = 200,
    batch_size: int = 32,
    samples: int = 1000,
    seed: int | None = None,
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> Trigger:
    """Craft an untargeted trigger on labelled training clouds. Pass a defended model to attack through its defense.

    Args:
        optimizer: `"fgsm"`, `"pgd"`, `"apgd"` or `"cw"`.
        shape: `"scattered"`, `"cluster"`, `"clusters"` (three), `"central"` (two clusters held near the centre),
            `"sphere"`, `"stick"`, or `"shift"`, which moves existing points instead of adding any.
        budget: the number of added points.
        radius: of a cluster or sphere (0.1), a stick (0.02) or the scatter (1), or the bound of a shift (0.05), as a
            fraction of the clouds' radius.
        clusters: how many clusters.
        samples: how many clouds of `data` are used.
    """
    check_model(model)
    check_choice(optimizer, "optimizer", _OPTIMIZERS)
    check_choice(shape, "shape", SHAPES)
    radius = None if radius is None else check_real(radius, "radius", 0, 100)
    clusters = None if clusters is None else check_int(clusters, "clusters")
    form = make_shape(shape, check_int(budget, "budget", 1, 100_000), radius, clusters)
    steps, batch_size, seed = check_int(steps, "steps"), check_int(batch_size, "batch_size"), resolve_seed(seed)
    data, samples = as_dataset(data), check_int(samples, "samples")
    with torch.inference_mode(False), torch.enable_grad():
        with seeded_globals(seed), torch.no_grad():
            example = next(batches(data, 1))
            classes = len(class_names(data))
            runner = discover(model, example, channels_first, forward, classes=classes)
            data = with_labels_for(runner.run(example), data)
        with seeded_globals(seed):
            count = length(data)
            drawn = next(batches(data, samples, None if count is None else torch.randperm(count).tolist()))
        clouds = evened(drawn).to(runner.device)
        objective = _Objective(runner, form, clouds.with_points(clouds.points.detach().clone()), batch_size, seed)
        starts = [form.start(objective.generator) for _ in range(1 if shape == "shift" else _RESTARTS)]
        free = max(starts, key=lambda start: objective.value(start, batch_size))
        path = _OPTIMIZERS[optimizer](objective, free, steps)
        *_, free = free, *islice(path, steps - 1, None)
        free = form.project(free.detach())
        if not objective.moved:
            warnings.warn("the model gave no gradient, so the trigger was not optimised", RuntimeWarning, stacklevel=2)
        with torch.no_grad():
            errors = objective.margins(free, torch.arange(len(clouds))) > 0
    trigger = objective.trigger(free)
    record = {
        "optimizer": optimizer,
        "shape": shape,
        "budget": 0 if shape == "shift" else budget,
        "radius": form.radius,
        "steps": steps,
        "seed": seed,
        "saw_defense": bool(getattr(unwrap(model), "is_defense", False)),
        "training_error": float(errors.float().mean()),
    }
    return Trigger(trigger.points.cpu(), None if trigger.shifts is None else trigger.shifts.cpu(), record)
