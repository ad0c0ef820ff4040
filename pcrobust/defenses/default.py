"""The default defense: remove what is foreign, turn the cloud upright, and ask a hesitant model again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pcrobust._adapter.outputs import Output
from pcrobust._adapter.watching import NoGradient
from pcrobust._core.clouds import Clouds
from pcrobust._core.threads import parallel_map
from pcrobust.defenses.calibration import Limits
from pcrobust.defenses.context import Context, Views
from pcrobust.defenses.purification import Purify, remove_foreign
from pcrobust.defenses.refocus import influence, least_influential
from pcrobust.geometry.surface import Surface, map_surfaces
from pcrobust.repairs import filling, smoothing
from pcrobust.repairs.pose import UPRIGHT, find_pose, is_turned, turned
from pcrobust.repairs.strays import find_detached

SURE = 3.0  # the log-odds of the best class against the second, from which a model is not asked again
FAR_TURNED = 35  # degrees, from which the object may simply be slanted, so that a tie goes to the cloud as it came
THIN = 0.93  # of the usual size
CLUTTERED = 0.1  # the share of removed points from which some clutter is likely to remain


class _View(NamedTuple):
    name: str
    cloud: Clouds
    prior: float = 1.0


@dataclass(frozen=True)
class Auto:
    def __call__(self, clouds: Clouds, context: Context) -> Views:
        limits, given = context.calibration.limits, clouds.sizes
        if context.calibration.panel is None:
            clouds, surfaces = remove_foreign(clouds, context)
        else:
            clouds = Purify()(clouds, context)
            surfaces = map_surfaces(lambda surface: surface, clouds)
        clouds, views = _upright(clouds, surfaces, context)
        outputs = [context.runner.run(_joined(clouds, views))]
        hesitant = (_margins(outputs[0])[: len(clouds)] < SURE).nonzero()[:, 0].tolist()
        more = _repairs(clouds, surfaces, hesitant, limits)
        more += _refocused(clouds, [at for at in hesitant if clouds.sizes[at] < (1 - CLUTTERED) * given[at]], context)
        if more:
            outputs.append(context.runner.run(_joined(None, more)))
        names = ["main"] * len(clouds) + [view.name for view in views + more]
        return _weighed(Output.cat(outputs), names, [1.0] * len(clouds) + [view.prior for view in views + more])


def _joined(main: Clouds | None, views: list[_View]) -> Clouds:
    return Clouds.cat([*([] if main is None else [main]), *(view.cloud for view in views)])


def _upright(clouds: Clouds, surfaces: list[Surface], context: Context) -> tuple[Clouds, list[_View]]:
    """The main clouds, and a second view where those may be wrong. The `surfaces` are kept up to date."""
    gain, views = context.calibration.limits.gain, []
    poses = parallel_map(find_pose, surfaces, sum(clouds.sizes))
    poses = [pose if is_turned(pose, gain) else UPRIGHT for pose in poses]
    main = clouds if all(pose is UPRIGHT for pose in poses) else turned(clouds, poses)
    for position, (pose, surface) in enumerate(zip(poses, surfaces)):
        if pose is not UPRIGHT:
            one, surfaces[position] = clouds.subset([position]), Surface(main.points[position, : main.sizes[position]])
            views.append(_View("not turned", one, 1.5 if pose.degrees > FAR_TURNED else 1.0))
            if context.record:
                context.record.act(one, f"turned by {pose.degrees:.0f}°: its flat sides were off the axes")
        elif (parts := np.any(find_detached(surface), 0)).any():
            keep = torch.from_numpy(~parts[surface.inverse]).to(clouds.points.device)
            views.append(_View("without its detached parts", clouds.subset([position]).select(keep[None])))
    return main, views


def _margins(output: Output) -> torch.Tensor:
    best = output.log_probs.detach().topk(2).values
    return output.per_cloud(best[..., 0] - best[..., 1])


def _repairs(clouds: Clouds, surfaces: list[Surface], positions: list[int], limits: Limits) -> list[_View]:
    gradients = torch.is_grad_enabled()  # each thread has its own mode

    def repair(position: int) -> list[_View]:
        with torch.set_grad_enabled(gradients):
            return list(_repairs_of(clouds.subset([position]), surfaces[position], limits))

    return [view for views in parallel_map(repair, positions, len(positions) * clouds.size) for view in views]


def _repairs_of(one: Clouds, surface: Surface, limits: Limits) -> Iterator[_View]:
    size = int(limits.size)
    if smoothing.noise_level(surface) > limits.noise:
        for name, shifts in (("denoised", smoothing.onto_flat_planes), ("smoothed", smoothing.onto_wide_planes)):
            yield _View(name, one.with_points(smoothing.shifted(one.points[0], shifts(surface)[surface.inverse])[None]))
    if surface.usable and len(surface) < THIN * size:
        one = one.take(torch.from_numpy(np.sort(surface.rows))[None].to(one.points.device))
        mirrors = filling.find_mirrors(surface)
        completions = filling.completions(surface, mirrors, size)
        added = [(f"holes filled by mirroring {'xyz'[mirror.axis]}", mirror.missing) for mirror in completions]
        if len(completions) < 2:
            added.append(("refilled", filling.new_points(surface, mirrors, size - len(surface))))
        for name, xyz in added:
            yield _View(name, one.with_points(filling.extended(one.points[0], xyz)[None]))


def _refocused(clouds: Clouds, positions: list[int], context: Context) -> list[_View]:
    with suppress(NoGradient):  # such a model is still defended by the other views
        if positions:
            some = clouds.subset(positions)
            scores, route = influence(context.runner, some)
            if context.record:
                context.record.route(some, route)
            kept = some.select(least_influential(some, scores, "entropy"))
            return [_View("refocused", kept.subset([place])) for place in range(len(kept))]
    return []


def _weighed(output: Output, names: list[str], priors: list[float]) -> Views:
    """A view counts for more the surer the model is of it: as the fourth power of its top probability."""
    owners, top = output.clouds.owners, output.per_cloud(output.log_probs.detach().amax(-1))
    weights = (4 * top).exp() * top.new_tensor(priors)
    return Views(output, names, weights / torch.zeros_like(weights).index_add(0, owners, weights)[owners])
