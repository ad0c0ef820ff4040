"""The record of what a defense did to one cloud."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcrobust._core.clouds import Clouds


class View(NamedTuple):
    """A version of the cloud that the model saw, and its share in the answer."""

    name: str
    points: Tensor
    weight: float = 1.0


class Verdict(NamedTuple):
    """Of a transplant test: the share of hosts that a segment fooled, and how much confidence they lost on average."""

    fooling_rate: float
    confidence_drop: float
    adversarial: bool


@dataclass(repr=False)
class Explanation:
    """What was done to one cloud, and why. All points are channels-last.

    Attributes:
        original: the cloud that came in, (N,C).
        points: the cloud that the model saw, or the main one if there are several `views`.
        keep: (N,), which of the original points are among `points`.
        actions: a sentence for each thing that was done. There is none if the cloud was left alone.
        views: every version that the model saw.
        scores: per-point maps (N,) by name, such as `"influence"` or `"attention"`.
        suspects: (N,) masks of the segments that were transplanted, with one of `verdicts` each.
        route: how the model's pooling was found, if that was needed.
        prediction: the defended class, or (N,) of them for a per-point model.
        passes: clouds that went through the model, forwards or backwards.
    """

    original: Tensor
    points: Tensor
    keep: Tensor
    actions: list[str]
    views: list[View]
    scores: dict[str, Tensor]
    suspects: list[Tensor]
    verdicts: list[Verdict]
    route: str | None
    prediction: Any
    passes: int

    @property
    def removed(self) -> Tensor:
        return self.original[~self.keep]

    def __repr__(self) -> str:
        answer = f"class {self.prediction}" if isinstance(self.prediction, int) else "a class for each point"
        heading = f"{answer}, from {len(self.points)} of {len(self.original)} points, passes: {self.passes}"
        return "\n  ".join([heading, *(self.actions or ["left as it was"])])

    def plot(self, **options: Any) -> Any:
        """Kept against removed points. The options are `plot_cloud`'s."""
        from pcrobust.plots import plot_selection

        return plot_selection(self.original, self.keep, **options)


class Record:
    """The explanations of one call, which the steps fill in along the way."""

    def __init__(self, clouds: Clouds) -> None:
        self.explanations = [
            Explanation(cloud, cloud, torch.empty(0), [], [], {}, [], [], None, None, 0)
            for cloud in clouds.unpadded(clouds.own.detach())
        ]

    def of(self, clouds: Clouds) -> list[Explanation]:
        return [self.explanations[owner] for owner in clouds.owners.tolist()]

    def on_originals(self, clouds: Clouds, values: Tensor) -> list[Tensor]:
        """Per-point `values` at the caller's rows, with zeros for the points that are gone."""
        spread = []
        for own, rows, part in zip(self.of(clouds), clouds.unpadded(clouds.rows), clouds.unpadded(values.detach())):
            spread.append(
                part.new_zeros(len(own.original) + 1).index_put((rows,), part)[:-1]
            )  # the last takes added ones
        return spread

    def act(self, clouds: Clouds, action: str) -> None:
        for own in self.of(clouds):
            own.actions.append(action)

    def route(self, clouds: Clouds, route: str) -> None:
        for own in self.of(clouds):
            own.route = route

    def note(self, clouds: Clouds, name: str, scores: Tensor) -> None:
        for own, values in zip(self.of(clouds), self.on_originals(clouds, scores)):
            own.scores[name] = values

    def removal(self, clouds: Clouds, keep: Tensor, why: str) -> None:
        for own, size, count in zip(self.of(clouds), clouds.sizes, (~keep & clouds.valid).sum(1).tolist()):
            if count:
                own.actions.append(
                    f"{f'removed {count} points' if count < size else 'kept all, as none would be left'}: {why}"
                )

    def change(self, before: Clouds, after: Clouds, name: str) -> None:
        pairs = zip(self.of(before), before.unpadded(before.xyz), after.unpadded(after.xyz), after.unpadded(after.rows))
        for own, old, new, rows in pairs:
            if len(new) < len(old) and (rows >= 0).all():
                own.actions.append(f"removed {len(old) - len(new)} points: {name} rejected them")
            elif len(new) != len(old):
                own.actions.append(f"{name} turned {len(old)} points into {len(new)}")
            elif not torch.equal(new, old.to(new)):
                own.actions.append(f"{name} moved the points")

    def views(self, clouds: Clouds, names: list[str], weights: Tensor) -> None:
        views = map(View, names, clouds.unpadded(clouds.own.detach()), weights.tolist())
        for own, keep, view in zip(self.of(clouds), self.on_originals(clouds, clouds.valid), views):
            own.views.append(view)
            if len(own.views) == 1:
                own.points, own.keep = own.views[0].points, keep
        for own in self.explanations:
            if len(own.views) > 1:
                own.actions.append("averaged over views: " + ", ".join(f"{v.name} ({v.weight:.0%})" for v in own.views))
