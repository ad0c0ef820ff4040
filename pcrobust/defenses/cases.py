"""The working state of one cloud on its way through a defense."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pcrobust._adapter.classifier import Classifier, by_size
from pcrobust._adapter.outputs import Answer, log_probabilities, stack_scores
from pcrobust._core.checks import to_host
from pcrobust._core.threads import parallel_map
from pcrobust.defenses.explanation import Explanation, Verdict, View
from pcrobust.geometry.surface import Surface

Result = TypeVar("Result")


@dataclass
class Case:
    owner: int  # its place in the caller's batch
    original: Tensor
    points: Tensor
    sources: Tensor  # for each of `points`, its row in `original`, or -1
    actions: list[str] = field(default_factory=list)
    suspects: list[Tensor] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    route: str | None = None
    views: list[View] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)  # of the views that the model has seen
    log_probs: list[np.ndarray] = field(default_factory=list)  # of those answers
    _notes: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _surface: Surface | None = None

    @classmethod
    def open(cls, owner: int, cloud: Tensor) -> "Case":
        return cls(owner, cloud, cloud, torch.arange(len(cloud), device=cloud.device))

    @property
    def surface(self) -> Surface:
        if self._surface is None:
            self._surface = Surface(self.points)
        return self._surface

    @property
    def keep(self) -> Tensor:
        return self.on_original(torch.ones_like(self.sources, dtype=torch.bool))

    def per_point(self, values: np.ndarray) -> Tensor:
        """From the surface's distinct points to `points`."""
        return torch.from_numpy(values[self.surface.inverse]).to(self.points.device)

    def on_original(self, values: Tensor, sources: Tensor | None = None) -> Tensor:
        """Per-point `values`, with zeros for the points that are gone."""
        spread = values.new_zeros(len(self.original) + 1)  # the last slot takes the added points
        spread[self.sources if sources is None else sources] = values
        return spread[:-1]

    def note(self, name: str, scores: Tensor) -> None:
        self._notes[name] = scores, self.sources

    def show(self, views: list[View]) -> None:
        self.views, self.answers, self.log_probs = views, [], []

    def replace(self, points: Tensor, sources: Tensor, action: str) -> None:
        self.points, self.sources, self._surface = points, sources, None
        self.actions.append(action)
        self.show([])

    def select(self, keep: Tensor, why: str) -> None:
        self.select_rows(keep.nonzero()[:, 0], why)

    def select_rows(self, rows: Tensor, why: str) -> None:
        if not len(rows):
            self.actions.append(f"kept every point, since none would be left: {why}")
        elif len(rows) < len(self.points):
            action = f"removed {len(self.points) - len(rows)} points: {why}"
            self.replace(self.points.index_select(0, rows), self.sources.index_select(0, rows), action)

    def explain(self, channels: int | None, prediction: int, passes: int, device: torch.device) -> Explanation:
        views = [view._replace(points=view.points.detach()[:, :channels].to(device)) for view in self.views]
        return Explanation(
            original=self.original.detach()[:, :channels].to(device),
            points=views[0].points,
            keep=self.keep.to(device),
            actions=self.actions,
            views=views,
            scores={name: self.on_original(*note).to(device) for name, note in self._notes.items()},
            suspects=[suspect.to(device) for suspect in self.suspects],
            verdicts=self.verdicts,
            route=self.route,
            prediction=prediction,
            passes=passes,
        )


def groups(cases: Sequence[Case]) -> Iterator[tuple[list[Case], Tensor]]:
    """The cases of each size, with their points as a batch."""
    for positions, batch in by_size([case.points for case in cases]):
        yield [cases[position] for position in positions], batch


def select_all(group: Sequence[Case], keep: Tensor, why: str) -> None:
    """`Case.select` for a batch of masks, which waits for a GPU once and not once a cloud."""
    for case, rows in zip(group, keep.nonzero()[:, 1].split(keep.sum(1).tolist())):
        case.select_rows(rows, why)


def map_cases(function: Callable[[Case], Result], cases: Sequence[Case]) -> list[Result]:
    gradients = torch.is_grad_enabled()  # each thread has its own mode

    def call(case: Case) -> Result:
        with torch.set_grad_enabled(gradients):
            return function(case)

    return parallel_map(call, cases, sum(len(case.points) for case in cases))


def answer(classifier: Classifier, cases: Sequence[Case]) -> None:
    """Run the model on every view that it has not seen."""
    pending = [(case, view) for case in cases for view in case.views[len(case.answers) :]]
    if pending:
        answers = classifier.run([view.points for _, view in pending], [case.owner for case, _ in pending])
        for (case, _), found, row in zip(pending, answers, to_host(log_probabilities(stack_scores(answers).detach()))):
            case.answers.append(found)
            case.log_probs.append(row)
