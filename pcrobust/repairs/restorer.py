"""`restore`: one network that removes what is foreign, denoises, and completes what a sensor did not see."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcrobust._core.clouds import Clouds, in_order
from pcrobust.geometry.forms import AnyClouds, read_clouds
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.ordering import distinct, shuffled_order
from pcrobust.geometry.sampling import resized
from pcrobust.geometry.surface import FEWEST_POINTS
from pcrobust.geometry.transforms import with_xyz
from pcrobust.repairs.restorer_network import SIZE, Network, standard_frame

WEIGHTS = Path(__file__).with_name("restorer.safetensors")  # written by benchmarks/train_restorer.py
FOREIGN = -0.5  # the log-odds from which a point goes: a model minds one stray more than one lost point
_MOST_EXAMINED, _POINTS_A_CPU_CALL, _POINTS_A_DEVICE_CALL = 1280, 4096, 2**17


class Restoration(NamedTuple):
    clouds: Clouds
    missing: Tensor  # (B,): the share of each object's surface that was not there
    foreign: Tensor  # (B,): the share of its points that did not belong


class Restorer(Network):
    """The network behind `restore`, with the shipped weights unless it is not `pretrained`. It is a step.

    `fit(restorer, clouds, critic=model)` adapts it to your own clean, unlabelled clouds.

    >>> Restorer()(torch.rand(2, 300, 3)).shape
    torch.Size([2, 1024, 3])
    """

    def __init__(self, pretrained: bool = True) -> None:
        from safetensors.torch import load_file

        with torch.device("meta" if pretrained else "cpu"):  # which draws no random numbers
            super().__init__()
        if pretrained:
            self.load_state_dict({name: value.float() for name, value in load_file(WEIGHTS).items()}, assign=True)

    def forward(self, points: AnyClouds) -> Any:
        form = read_clouds(points)
        return form.edited(self.restoration(form.clouds).clouds)

    def restoration(self, clouds: Clouds) -> Restoration:
        parts = [(positions, self._restored(drawn)) for positions, drawn in _draws(clouds)]
        shares = (in_order([(positions, part[place]) for positions, part in parts]) for place in (1, 2))
        return Restoration(Clouds.join([(positions, part.clouds) for positions, part in parts]), *shares)

    def damage_odds(self, clouds: Clouds) -> Tensor:
        """The log-odds (B,) that each cloud is damaged, from the first layers alone."""
        parts = []
        for positions, drawn in _draws(clouds):
            odds = torch.full((len(drawn),), -torch.inf, device=drawn.points.device)
            with torch.no_grad(), torch.autocast(odds.device.type, enabled=False):
                parts.append(
                    (positions, odds if drawn.size < FEWEST_POINTS else self.glance(self._standard(drawn)[0])[1])
                )
        return in_order(parts)

    def _standard(self, drawn: Clouds) -> tuple[Tensor, Tensor, Tensor]:
        centre, scale = standard_frame(drawn.xyz.double())
        return ((drawn.xyz - centre) / scale).to(self.queries.dtype), centre, scale

    def _restored(self, drawn: Clouds) -> Restoration:
        if drawn.size < FEWEST_POINTS:
            return Restoration(resized(drawn, SIZE), *torch.zeros(2, len(drawn), device=drawn.points.device))
        xyz, centre, scale = self._standard(drawn)
        with torch.autocast(xyz.device.type, enabled=False):
            findings = self.examine(xyz, self.glance(xyz)[0])
            keep, missing = findings.foreign < FOREIGN, findings.missing.detach().clamp(0, 0.9)
            moved, places = self.assemble(xyz, findings, keep, missing)
        # A new point takes its other channels from the nearest one that belongs.
        is_new, kept = places >= drawn.size, replace(drawn, points=xyz).renumbered().select(keep)
        closest = kept.rows.gather(1, nearest(kept.xyz, 1, moved, lengths=kept.lengths).indices[..., 0])
        restored = drawn.take(torch.where(is_new, closest, places))
        rows = restored.rows.masked_fill(is_new, -1)
        restored = replace(restored, points=with_xyz(restored.points, moved * scale + centre), rows=rows)
        order = rows.masked_fill(rows < 0, torch.iinfo(rows.dtype).max).argsort(dim=1, stable=True)
        return Restoration(restored.take(order), missing.float(), (~keep).float().mean(1))


def _draws(clouds: Clouds) -> list[tuple[list[int], Clouds]]:
    """Batches of shuffled, distinct points. Each cloud gives up a few, so that similar sizes share a batch."""
    unique = distinct(clouds)[0]
    shuffled = clouds.take(unique.rows.gather(1, shuffled_order(unique, seed=0)), unique.lengths)
    counts = [min(size, _MOST_EXAMINED) for size in shuffled.sizes]
    counts = [count - count % 2 ** max(count.bit_length() - 4, 0) for count in counts]
    batches = []
    for positions, group in shuffled.groups(counts):
        count = counts[positions[0]]
        group = replace(group, points=group.points[:, :count], rows=group.rows[:, :count], lengths=None)
        step = max(1, (_POINTS_A_CPU_CALL if group.points.is_cpu else _POINTS_A_DEVICE_CALL) // SIZE)
        for start in range(0, len(group), step):
            batches.append((positions[start : start + step], group.subset(range(len(group))[start : start + step])))
    return batches


@functools.cache
def shipped(device: torch.device) -> Restorer:
    with torch.inference_mode(False):
        return Restorer().to(device).requires_grad_(False).eval()


def restore(points: AnyClouds) -> Any:
    """Repair scans of one Y-up object each: (B,N,C) clouds become (B,1024,C), in their own frame.

    Floors, walls and outliers go, the rest is denoised, and what the sensor did not see is added. The kept points come
    first, in their order. A dense scan is thinned, and a cloud of under 48 distinct points is only repeated.

    >>> restore(torch.rand(2, 300, 3)).shape
    torch.Size([2, 1024, 3])
    """
    form = read_clouds(points)
    return form.edited(shipped(form.clouds.points.device).restoration(form.clouds).clouds)
