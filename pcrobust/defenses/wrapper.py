"""`defend`: the one Module of the library."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcrobust._adapter.arguments import Arguments, channels_last, clouds_of
from pcrobust._adapter.classifier import Classifier, Model, check_model
from pcrobust._adapter.outputs import in_convention, log_probabilities, merge, stack_scores, with_scores, without_batch
from pcrobust._core.checks import check_int
from pcrobust.data.batches import trusted_clouds
from pcrobust.defenses.calibration import Calibration
from pcrobust.defenses.cases import Case, answer
from pcrobust.defenses.default import Auto
from pcrobust.defenses.explanation import View
from pcrobust.defenses.methods import Step, make_stages
from pcrobust.defenses.purification import Purify


class _Run(NamedTuple):
    classifier: Classifier
    cases: list[Case]
    single: bool
    device: torch.device


class Defense(nn.Module):
    """A model behind a defense. Make one with `defend`."""

    is_defense = True

    def __init__(
        self, model: Model, stages: Sequence[Any], size: int | None, channels_first: bool | None, forward: Model | None
    ) -> None:
        super().__init__()
        self.model, self.stages, self.calibration = model, list(stages), Calibration()
        steps = [getattr(stage, "step", None) for stage in stages]
        self.steps = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))
        self.size, self.channels_first, self.call = size, channels_first, forward
        self.training = getattr(model, "training", False)

    def extra_repr(self) -> str:
        return "\n".join([*map(repr, self.stages), f"size={self.size}"])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the model takes, or a list of unequal clouds, and returns what the model returns."""
        _, cases, single, _ = self._run(args, kwargs)
        output = merge([case.answers[0] for case in cases])
        if any(len(case.views) > 1 for case in cases):
            output = with_scores(output, _scores(cases))
        return without_batch(output) if single else output

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """Called like `forward`. Returns an `Explanation` for each cloud, or just one for a cloud without B."""
        with torch.no_grad():
            classifier, cases, single, device = self._run(args, kwargs)
        channels = classifier.arguments.channels
        predictions = _scores(cases).argmax(1).tolist()
        found = [c.explain(channels, label, classifier.passes[c.owner], device) for c, label in zip(cases, predictions)]
        return found[0] if single else found

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Run:
        points, *args = args or [kwargs.pop(self._points_name(kwargs))]
        clouds, first, single = clouds_of(points, self.channels_first)
        dtype, device = clouds[0].dtype, clouds[0].device
        arguments, clouds = Arguments.pack(clouds, first, args, kwargs)
        sizes = [self.size or len(cloud) for cloud in clouds]
        classifier = Classifier(
            self.model, first, self.call, sizes, dtype, arguments, device, always_resize=bool(self.size), may_pad=True
        )
        classifier.confirm_arguments(clouds[0])
        if device.type != "cpu" and any(isinstance(stage, Auto | Purify) for stage in self.stages):
            clouds = list(torch.cat(clouds).cpu().split([len(cloud) for cloud in clouds]))  # their geometry is there
        cases = [Case.open(owner, cloud) for owner, cloud in enumerate(clouds)]
        for stage in self.stages:
            stage(classifier, cases, self.calibration)
        for case in cases:
            case.views = case.views or [View("main", case.points)]
        answer(classifier, cases)
        return _Run(classifier, cases, single, device)

    def _points_name(self, kwargs: Mapping[str, Any]) -> str:
        """For a caller who passes the points by the model's own keyword."""
        name = (
            "points"
            if "points" in kwargs
            else next(iter(inspect.signature(getattr(self.model, "forward", self.model)).parameters))
        )
        if name not in kwargs:
            raise TypeError("pass the points as the first argument")
        return name

    def _calibrate(self, clean: Any, extras: Sequence[Any] | Mapping[str, Any]) -> None:
        purify = next((stage for stage in self.stages if isinstance(stage, Purify)), Purify())
        if extras:
            batch, first = channels_last(clean, self.channels_first, "clean")
            args, kwargs = ((), extras) if isinstance(extras, Mapping) else (extras, {})
            arguments, packed = Arguments.pack(list(batch.points.detach()), first, args, kwargs)
            clouds = torch.stack(packed)
            classifier = Classifier(self.model, first, self.call, [clouds.shape[1]], batch.points.dtype, arguments)
        else:
            clouds, layout = trusted_clouds(clean, self.channels_first)
            classifier = Classifier.discover(self.model, clouds[0], self.channels_first, self.call, self.size, layout)
        self.calibration.fit(classifier, clouds, purify, purify)


def _scores(cases: Sequence[Case]) -> Tensor:
    """For each cloud, the weighted mean of its views' probabilities, in the model's own convention."""
    most = max(len(case.views) for case in cases)
    scores = stack_scores([case.answers[view % len(case.views)] for case in cases for view in range(most)])
    scores = scores.view(len(cases), most, -1)
    weights = torch.tensor([[view.weight for view in case.views] + [0] * (most - len(case.views)) for case in cases])
    log_probs = log_probabilities(scores)
    mean = in_convention((log_probs + weights.log()[..., None].to(log_probs)).logsumexp(1), scores[:, 0])
    alone = torch.tensor([len(case.views) == 1 for case in cases], device=scores.device)
    return torch.where(alone[:, None], scores[:, 0], mean)


def defend(
    model: Model,
    method: str | Step | Sequence[str | Step] = "auto",
    *,
    clean: Any = None,
    clean_args: Sequence[Any] | Mapping[str, Any] = (),
    size: int | None = None,
    channels_first: bool | None = None,
    forward: Model | None = None,
    **options: Any,
) -> Defense:
    """Wrap a trained classifier, unchanged, in a defense. The model always runs in eval mode.

    Args:
        model: any `nn.Module` or callable that gives class scores for a batch of clouds.
        method: `"auto"`, `"refocus"`, `"purify"`, `"sor"`, `"srs"`, `"cvar"`, a step, or a list of these in order.
            A step takes a channels-last batch (B,N,C), and returns keep masks (B,N) or new points (B,M,C).
        clean: a few dozen trusted clouds, as a batch in the model's layout or a Dataset. `"purify"` needs them, and
            `"auto"` uses them to fit its limits and to test for triggers.
        clean_args: the model's further arguments for a `clean` batch, as a tuple or a dict.
        size: bring every cloud to this many points just before the model sees it.
        channels_first: only needed where the shape is ambiguous.
        forward: `forward(model, points, ...)`, for a model that takes or returns something else.
        **options: of the named methods, such as `keep=` and `layer=` of `refocus_select`.

    >>> from pcrobust.models import PointNet
    >>> defend(PointNet(10))(torch.rand(2, 256, 3)).shape
    torch.Size([2, 10])
    """
    check_model(model)
    size = None if size is None else check_int(size, "size")
    defense = Defense(model, make_stages(method, options), size, channels_first, forward)
    if clean is None and any(isinstance(stage, Purify) for stage in defense.stages):
        raise ValueError("method='purify' needs clean=, a few dozen trusted clouds to transplant suspects onto")
    if clean is not None and any(isinstance(stage, Auto | Purify) for stage in defense.stages):
        defense._calibrate(clean, clean_args)
    return defense
