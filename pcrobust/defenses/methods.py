"""The named methods, and a user's own steps, in the one form that a defense runs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from pcrobust._adapter.classifier import Classifier, in_mode, modules_of, repeatable
from pcrobust._core.checks import as_batch, as_tensor, check_choice, check_options
from pcrobust.defenses.calibration import Calibration
from pcrobust.defenses.cases import Case, groups, select_all
from pcrobust.defenses.cvar import check_cvar, lowest_risk
from pcrobust.defenses.default import Auto
from pcrobust.defenses.purification import Purify
from pcrobust.defenses.refocus import check_keep, influence, least_influential
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.transforms import with_channels
from pcrobust.repairs.sor_srs import sor_select, srs_select

Step = Callable[[Tensor], Any]
Stage = Callable[[Classifier, Sequence[Case], Calibration], None]


@dataclass(frozen=True)
class Refocus:
    keep: str | int = "entropy"
    layer: nn.Module | str | None = None

    def __post_init__(self) -> None:
        check_keep(self.keep)

    def __call__(self, classifier: Classifier, cases: Sequence[Case], calibration: Calibration) -> None:
        for group, batch in groups(cases):
            scores, route = influence(classifier, batch, [case.owner for case in group], self.layer)
            for case, row in zip(group, scores):
                case.note("influence", row)
                case.route = route
            select_all(group, least_influential(batch, scores, self.keep), f"they have the most influence, by {route}")


@dataclass(frozen=True)
class CVaR:
    drop: float = 0.08
    steps: int = 1
    copies: int = 5

    def __post_init__(self) -> None:
        check_cvar(self.drop, self.steps, self.copies)

    def __call__(self, classifier: Classifier, cases: Sequence[Case], calibration: Calibration) -> None:
        for group, batch in groups(cases):
            owners = [case.owner for case in group]
            masks, risks = lowest_risk(classifier, batch, owners, self.drop, self.steps, self.copies, seed=0)
            for case, row in zip(group, risks):
                case.note("risk", row)
            select_all(group, masks, "they carry the highest risk")


@dataclass(frozen=True)
class Apply:
    """A step: any callable from a channels-last batch to keep masks or new clouds."""

    step: Step

    def __call__(self, classifier: Classifier, cases: Sequence[Case], calibration: Calibration) -> None:
        function = self.step.func if isinstance(self.step, functools.partial) else self.step
        name = getattr(function, "__name__", type(function).__name__)
        # Our own steps carry and turn the channels that hold per-point arguments. A user's step never sees them.
        ours = str(getattr(function, "__module__", "")).startswith("pcrobust.")
        channels = None if ours else classifier.arguments.channels
        for group, batch in groups(cases):
            with repeatable(), in_mode(modules_of(self.step), False):
                results = self.step(batch[..., :channels])
            results = results if isinstance(results, list | tuple) else as_tensor(results, f"the result of {name}")
            if getattr(results, "ndim", 2) < 2 or len(results) != len(group):
                found = tuple(results.shape) if isinstance(results, Tensor) else f"a list of {len(results)}"
                raise ValueError(
                    f"the step {name} got points of shape {tuple(batch[..., :channels].shape)}, and must return a "
                    f"boolean (B, N) mask or (B, M, C) points, not {found}"
                )
            if isinstance(results, Tensor) and results.dtype == torch.bool and results.shape == batch.shape[:2]:
                select_all(group, results.to(batch.device), f"{name} rejected them")
                continue
            for case, result in zip(group, results):
                _apply(case, as_tensor(result, f"the result of {name}").to(batch.device), name)


def _apply(case: Case, result: Tensor, name: str) -> None:
    old = case.points
    if result.dtype == torch.bool and result.shape == (len(old),):
        return case.select(result, f"{name} rejected them")
    if result.ndim != 2 or not result.is_floating_point():
        raise ValueError(
            f"the step {name} must return a boolean mask of {len(old)} values or floating-point (M, C) points for "
            f"each cloud, not {tuple(result.shape)} of {result.dtype}"
        )
    new = as_batch(result, f"the result of {name}").points[0].to(old)
    if torch.equal(new, old[:, : new.shape[1]]):
        return None
    distances, rows = (part[0, :, 0] for part in nearest(old[None, :, :3], 1, new[None, :, :3]))
    if len(new) == len(old) and distances.any():  # moved, so each row is still the same point
        moved = torch.cat([new, old[:, new.shape[1] :]], 1)
        return case.replace(moved, case.sources, f"{name} moved the points")
    if new.shape[1] < old.shape[1] and distances.min() > 0:
        raise ValueError(
            f"the step {name} both moved the points and changed their number, so their other channels and per-point "
            "arguments cannot follow them; split it into two steps"
        )
    sources = torch.where(distances == 0, case.sources[rows], -1)
    return case.replace(
        with_channels(new[None], old[None])[0], sources, f"{name} turned {len(old)} points into {len(new)}"
    )


_STAGES: dict[str, Any] = {"auto": Auto, "refocus": Refocus, "purify": Purify, "cvar": CVaR}
_FILTERS: dict[str, Any] = {"sor": sor_select, "srs": srs_select}
METHODS = (*_STAGES, *_FILTERS)


def make_stages(method: Any, options: dict[str, Any]) -> list[Stage]:
    """Each option goes to every named method that has it."""
    stages: list[Stage] = []
    known: set[str] = set()
    for item in method if isinstance(method, list | tuple) else [method]:
        if callable(item):
            stages.append(Apply(item))
            continue
        check_choice(item, "method, unless it is a step or a list,", METHODS)
        names = (
            {field.name for field in fields(_STAGES[item])} if item in _STAGES else set(_FILTERS[item].__kwdefaults__)
        )
        chosen = {name: value for name, value in options.items() if name in names}
        known |= names
        if item in _STAGES:
            stages.append(_STAGES[item](**chosen))
        else:
            step = functools.partial(_FILTERS[item], **chosen)
            with repeatable():
                step(torch.eye(3))  # a bad option is refused now, not at the first call
            stages.append(Apply(step))
    check_options(options, known, f"method={method!r}")
    return stages
