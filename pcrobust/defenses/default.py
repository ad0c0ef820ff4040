"""The default defense: remove what is foreign, turn the cloud upright, and ask a hesitant model again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pcrobust._adapter.classifier import Classifier
from pcrobust.defenses.calibration import Calibration, Limits
from pcrobust.defenses.cases import Case, answer, groups, map_cases
from pcrobust.defenses.explanation import View
from pcrobust.defenses.purification import Purify, remove_foreign
from pcrobust.defenses.refocus import influence, least_influential
from pcrobust.repairs import filling, smoothing
from pcrobust.repairs.pose import find_pose, is_turned, turn
from pcrobust.repairs.strays import find_detached

SURE = 3.0  # the log-odds of the best class against the second, from which a model is not asked again
FAR_TURNED = 35  # degrees, from which the object may simply be slanted, so that a tie goes to the cloud as it came
THIN = 0.93  # of the usual size
CLUTTERED = 0.1  # the share of removed points from which some clutter is likely to remain


@dataclass(frozen=True)
class Auto:
    def __call__(self, classifier: Classifier, cases: Sequence[Case], calibration: Calibration) -> None:
        limits = calibration.limits
        if calibration.panel is None:
            map_cases(lambda case: remove_foreign(case, limits), cases)
        else:
            Purify()(classifier, cases, calibration)
        cluttered = {case.owner for case in cases if len(case.points) < (1 - CLUTTERED) * len(case.original)}
        map_cases(lambda case: _first_views(case, limits), cases)
        answer(classifier, cases)
        hesitant = [case for case in cases if _margin(case) < SURE]
        for case, views in zip(hesitant, map_cases(lambda case: list(_repairs(case, limits)), hesitant)):
            case.views += views
        _refocus(classifier, [case for case in hesitant if case.owner in cluttered])
        answer(classifier, hesitant)
        for case in cases:
            _weigh(case)


def _first_views(case: Case, limits: Limits) -> None:
    pose, others = find_pose(case.surface), []
    if is_turned(pose, limits.gain):
        others.append(View("not turned", case.points, 1.5 if pose.degrees > FAR_TURNED else 1.0))
        action = f"turned by {pose.degrees:.0f}°: its flat sides were off the axes"
        case.replace(turn(case.points, pose), case.sources, action)
    elif (parts := np.any(find_detached(case.surface), 0)).any():
        others.append(View("without its detached parts", case.points[case.per_point(~parts)]))
    case.show([View("main", case.points), *others])


def _margin(case: Case) -> float:
    best = np.sort(case.log_probs[0])[::-1]
    return float(best[0] - best[min(1, len(best) - 1)])


def _repairs(case: Case, limits: Limits) -> Iterator[View]:
    cloud, surface, size = case.points, case.surface, int(limits.size)
    if smoothing.noise_level(surface) > limits.noise:
        yield View("denoised", smoothing.shifted(cloud, smoothing.onto_flat_planes(surface)[surface.inverse]))
        yield View("smoothed", smoothing.shifted(cloud, smoothing.onto_wide_planes(surface)[surface.inverse]))
    if surface.usable and len(surface) < THIN * size:
        cloud = cloud if len(cloud) == len(surface) else cloud[sorted(surface.rows)]
        mirrors = filling.find_mirrors(surface)
        completions = filling.completions(surface, mirrors, size)
        for mirror in completions:
            yield View(f"holes filled by mirroring {'xyz'[mirror.axis]}", filling.extended(cloud, mirror.missing))
        if len(completions) < 2:
            yield View("refilled", filling.extended(cloud, filling.new_points(surface, mirrors, size - len(surface))))


def _refocus(classifier: Classifier, cases: Sequence[Case]) -> None:
    for group, batch in groups(cases):
        try:
            scores, route = influence(classifier, batch, [case.owner for case in group])
        except (ValueError, RuntimeError):  # a model without gradients is still defended by the other views
            return
        for case, keep in zip(group, least_influential(batch, scores, "entropy")):
            case.route = route
            case.views.append(View("refocused", case.points[keep]))


def _weigh(case: Case) -> None:
    """A view counts for more the surer the model is of it: as the fourth power of its top probability."""
    if len(case.views) > 1:
        weights = np.exp(4 * np.max(case.log_probs, 1).astype(np.float64)) * [view.weight for view in case.views]
        case.views = [
            view._replace(weight=share) for view, share in zip(case.views, (weights / weights.sum()).tolist())
        ]
        case.actions.append("averaged over views: " + ", ".join(f"{v.name} ({v.weight:.0%})" for v in case.views))
