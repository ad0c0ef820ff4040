"""Segment-aware purification: find the suspects in a cloud, test them on clean hosts, and remove the guilty."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import inf
from typing import Any

import torch
from torch import Tensor

from pcrobust._adapter.classifier import Classifier, Model
from pcrobust._core.checks import Points, check_options, to_host
from pcrobust.data.batches import trusted_clouds
from pcrobust.defenses.attention import attention_if_any
from pcrobust.defenses.calibration import Calibration, Limits
from pcrobust.defenses.cases import Case, map_cases
from pcrobust.defenses.suspects import Search, Suspects, find_suspects
from pcrobust.defenses.transplant import Trial, judge
from pcrobust.repairs.strays import find_detached, find_strays, may_be_strays

PAPER_PURIFICATION = {"geometry": False, "ranking": "attention", "scale": 20, "grow": False, "mask_rate": 0.2}
_WORTH_TESTING, _BLATANT = -1.0, 0.3  # suspicion beyond the calibrated limit


def remove_foreign(case: Case, limits: Limits) -> None:
    """Remove what geometry alone shows not to belong."""
    strays = find_strays(case.surface, limits.contamination)
    case.select(case.per_point(~strays), "they lie on no surface of the object")
    foreign = find_detached(case.surface)[0]
    if foreign.mean() > limits.detached and (strays.any() or may_be_strays(case.surface, foreign)):
        case.select(case.per_point(~foreign), "they are detached, and sampled unlike the object")


@dataclass(frozen=True)
class Purify(Search, Trial):
    geometry: bool = True

    def __post_init__(self) -> None:
        Search.__post_init__(self)
        Trial.__post_init__(self)

    def __call__(self, classifier: Classifier, cases: Sequence[Case], calibration: Calibration) -> None:
        limits, panel = calibration.limits, calibration.panel
        assert panel is not None
        if self.geometry:
            map_cases(lambda case: remove_foreign(case, limits), cases)
        cases = [case for case in cases if case.surface.usable]
        maps, predictions = _attend(classifier, cases)
        # Clean clouds have suspects too. Only one that is nearly as strong as their strongest is followed up.
        graded = self.ranking == "suspicion" and self.grow
        weak, blatant = (limits.suspicion + _WORTH_TESTING, limits.suspicion + _BLATANT) if graded else (-inf, inf)
        found = map_cases(lambda case: self._suspects(case, maps[case.owner], weak), cases)
        strengths = {case.owner: suspects.strength for case, suspects in zip(cases, found)}
        accused = [(case, case.per_point(mask)) for case, suspects in zip(cases, found) for mask in suspects.masks]
        if self.grow and accused:  # a suspect whose removal changes nothing is not worth a test
            rest = classifier.log_probs([c.points[~mask] for c, mask in accused], [c.owner for c, _ in accused])
            accused = [
                pair for pair, label in zip(accused, rest.argmax(1).tolist()) if label != predictions[pair[0].owner]
            ]
        segments, owners = [case.points[mask] for case, mask in accused], [case.owner for case, _ in accused]
        guilty: dict[int, Tensor] = {}
        for (case, mask), verdict in zip(accused, judge(classifier, panel, segments, owners, self)):
            case.suspects.append(case.on_original(mask))
            case.verdicts.append(verdict)
            if verdict.adversarial or strengths[case.owner] > blatant:
                guilty[case.owner] = guilty.get(case.owner, mask) | mask
        for case in cases:
            if case.owner in guilty:
                fooled = max(verdict.fooling_rate for verdict in case.verdicts)
                case.select(~guilty[case.owner], f"they are suspect, and fooled {fooled:.0%} of the clean hosts")

    def _suspects(self, case: Case, scores: Tensor, beyond: float) -> Suspects:
        suspects = find_suspects(case.surface, to_host(scores)[case.surface.rows], self, beyond)
        case.note("attention", scores)
        case.note("suspicion", case.per_point(suspects.scores))
        return suspects


def _attend(classifier: Classifier, cases: Sequence[Case]) -> tuple[dict[int, Tensor], dict[int, int]]:
    maps, predictions = {}, {}
    for positions, batch in classifier.batches(
        [case.points.detach() for case in cases], [case.owner for case in cases]
    ):
        group = [cases[position] for position in positions]
        scores, log_probs = attention_if_any(classifier, batch, [case.owner for case in group])
        for case, row, label in zip(group, scores, log_probs.argmax(1).tolist()):
            maps[case.owner], predictions[case.owner] = row[: len(case.points)], label
    return maps, predictions


def purify_select(
    model: Model,
    points: Points,
    clean: Any,
    *,
    channels_first: bool | None = None,
    forward: Model | None = None,
    **options: Any,
) -> Any:
    """The keep mask (B,N) without a universal trigger. It calibrates at each call; `defend` does so once.

    Args:
        clean: a few dozen trusted clouds: a batch in the model's layout, or a Dataset.
        **options: `geometry=True` first removes strays and detached clusters. `ranking` orders the `segments`
            (`"wavelet"` at `scale`, `"ball"` or `"voxel"`, around `centres` points) by `"suspicion"`, `"attention"`
            or at `"random"`. The top `suspects` are tested one by one or, with `grow=True`, grown and tested
            together. `hosts`, `mask_rate` and `decision` are `transplant_test`'s. `**PAPER_PURIFICATION` gives the
            paper's own settings.
    """
    check_options(options, [option.name for option in fields(Purify)], "purify_select")
    purify, calibration = Purify(**options), Calibration()
    classifier, batch = Classifier.bind(model, points, channels_first, forward)
    clouds = trusted_clouds(clean, channels_first)[0]
    if clouds.shape[2] != batch.points.shape[2]:
        raise ValueError(
            f"clean has {clouds.shape[2]} channels and points has {batch.points.shape[2]}; they must agree"
        )
    classifier.device = classifier.device or batch.points.device
    calibration.fit(classifier, clouds, purify, purify)
    cases = [Case.open(owner, cloud) for owner, cloud in enumerate(batch.points.detach().cpu())]
    purify(classifier, cases, calibration)
    return batch.restore(torch.stack([case.keep for case in cases]).to(batch.points.device))
