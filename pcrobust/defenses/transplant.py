"""The transplant test (purification paper, eqs. 11 to 15): a universal trigger fools the model on other clouds too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcrobust._adapter.arguments import channels_last
from pcrobust._adapter.classifier import Classifier, Model
from pcrobust._core.checks import Points, check_choice, check_int, check_real, to_host
from pcrobust.data.batches import trusted_clouds
from pcrobust.defenses.attention import attention_if_any
from pcrobust.defenses.explanation import Verdict
from pcrobust.geometry.ordering import canonical_order
from pcrobust.geometry.segments import SCALE, THRESHOLD, pick_centres, wavelet_members
from pcrobust.geometry.surface import Surface
from pcrobust.geometry.transforms import with_channels

_GAMMA = 0.5
_HOSTS_A_ROUND = 8
_CONTROLS = 12  # genuine segments, and half as many blobs
_LEAST_FOOLING = 0.15  # below this nothing is adversarial, however tame the control group
_PAPER_FOOLING = 0.7


@dataclass(frozen=True)
class Trial:
    """How a segment is tested. See `transplant_test` for the meaning of each field."""

    hosts: int = 24
    mask_rate: float = 1.0
    decision: str = "two-means"

    def __post_init__(self) -> None:
        check_int(self.hosts, "hosts", 2)
        check_real(self.mask_rate, "mask_rate", 0, 1)
        check_choice(self.decision, "decision", ("two-means", "threshold"))


class Panel(NamedTuple):
    """Clean `hosts` (H,N,C), the model's `log_probs` on them, and the (fooling rate, drop) of harmless `controls`."""

    hosts: Tensor
    log_probs: Tensor
    controls: Tensor


def transplant_test(
    model: Model,
    segment: Points,
    clean: Any,
    *,
    hosts: int = 24,
    mask_rate: float = 1.0,
    decision: str = "two-means",
    channels_first: bool | None = None,
    forward: Model | None = None,
) -> Verdict:
    """Paste a segment onto clean clouds, in its own place, and see whether it changes the model's mind.

    Args:
        segment: the points (M,C), in the model's layout.
        clean: a few dozen trusted clouds: a batch in the model's layout, or a Dataset.
        hosts: how many of them to use.
        mask_rate: each copy holds a point with this probability. The paper's is 0.2.
        decision: `"two-means"` compares with a control group of genuine high-attention segments and Gaussian blobs.
            `"threshold"` is the paper's simpler rule, that under 30% of the hosts keep their class.
    """
    trial = Trial(hosts, mask_rate, decision)
    clouds, first = trusted_clouds(clean, channels_first)
    classifier = Classifier.discover(model, clouds[0], channels_first, forward, likely_first=first)
    shape, channels = tuple(np.shape(segment))[-2:], clouds.shape[2]
    transposed = classifier.channels_first if shape == (channels, channels) else shape[-1:] != (channels,)
    batch, _ = channels_last(segment, transposed and shape[:1] == (channels,), "segment")
    if len(batch.points) != 1:
        raise ValueError(f"segment must be one set of points, got a batch of {len(batch.points)}; test them in turn")
    clouds = clouds[:hosts]
    maps, log_probs = attention_if_any(classifier, clouds, [0] * len(clouds))
    panel = make_panel(classifier, clouds, maps, log_probs, trial)
    return judge(classifier, panel, [batch.points[0]], [0], trial, stop_early=False)[0]


def make_panel(classifier: Classifier, clouds: Tensor, maps: Tensor, log_probs: Tensor, trial: Trial) -> Panel:
    """Measure the control group: a genuine wing tip on a chair is an outlier too, and must not count as a trigger."""
    panel = Panel(clouds[: trial.hosts], log_probs[: trial.hosts], torch.zeros(0, 2))
    genuine = [_most_noticed(cloud, scores) for cloud, scores in zip(clouds[-_CONTROLS:], maps[-_CONTROLS:])]
    generator, xyz = np.random.default_rng(0), to_host(clouds[..., :3]).reshape(-1, 3).astype(np.float64)
    blobs = []
    for part in genuine[::2]:
        centre = generator.normal(xyz.mean(0), xyz.std(0))
        blob = generator.normal(centre, to_host(part[:, :3]).std(0), (len(part), 3))
        blobs.append(with_channels(torch.from_numpy(blob)[None], part[None])[0])
    controls = [*genuine, *blobs]
    effects = _effects(classifier, panel, controls, [0] * len(controls), range(len(panel.hosts)), trial.mask_rate)
    return panel._replace(controls=effects.mean(1))


def _most_noticed(cloud: Tensor, scores: Tensor) -> Tensor:
    surface = Surface(cloud)
    if not surface.usable:
        return cloud[surface.rows]
    members = wavelet_members(surface.xyz, surface.neighbors, pick_centres(surface.xyz, 32), SCALE, THRESHOLD, True)
    return cloud[surface.rows[members[np.argmax(members @ to_host(scores)[surface.rows] / members.sum(1))]]]


def _effects(
    classifier: Classifier, panel: Panel, segments: Sequence[Tensor], owners: Sequence[int], hosts: range, rate: float
) -> Tensor:
    """(segments, hosts, 2): whether each host was fooled, and the confidence that it lost in its own class."""
    clouds, hosted = [], panel.hosts[hosts.start : hosts.stop].cpu()
    for segment in segments:
        segment = segment.detach()[canonical_order(segment)].to(hosted)
        targets = with_channels(hosted[..., : segment.shape[1]], segment.expand(len(hosted), -1, -1))
        for host, target in zip(hosts, targets):
            generator = np.random.default_rng(host)
            joined = torch.cat([target, segment[torch.from_numpy(generator.random(len(segment)) < rate)]])
            # Shuffled, since a model with a fixed pool size ignores whatever comes last.
            clouds.append(joined.index_select(0, torch.from_numpy(generator.permutation(len(joined)))))
    classifier = replace(classifier, device=panel.hosts.device)
    after = classifier.log_probs(clouds, [owner for owner in owners for _ in hosts]).view(len(segments), len(hosts), -1)
    before, labels = panel.log_probs[hosts.start : hosts.stop].to(after).max(1)
    drops = before.exp() - after.gather(2, labels.expand(len(segments), -1)[..., None])[..., 0].exp()
    return torch.stack([(after.argmax(2) != labels).to(drops), drops], -1).cpu()


def judge(
    classifier: Classifier,
    panel: Panel,
    segments: Sequence[Tensor],
    owners: Sequence[int],
    trial: Trial,
    stop_early: bool = True,
) -> list[Verdict]:
    """Test all segments together, a few hosts at a time, each until two standard errors cannot change its verdict."""
    effects: list[list[Tensor]] = [[] for _ in segments]
    verdicts, undecided, controls = {}, list(range(len(segments))), to_host(panel.controls)
    for start in range(0, len(panel.hosts), _HOSTS_A_ROUND):
        if not undecided:
            break
        hosts, asked = range(start, min(start + _HOSTS_A_ROUND, len(panel.hosts))), undecided
        found = _effects(
            classifier, panel, [segments[i] for i in asked], [owners[i] for i in asked], hosts, trial.mask_rate
        )
        undecided = []
        for index, new in zip(asked, found):
            effects[index].append(new)
            seen = torch.cat(effects[index]).double().numpy()
            mean, doubt = seen.mean(0), 2 * seen.std(0) / np.sqrt(len(seen))
            low, middle, high = (is_adversarial(mean + side * doubt, controls, trial.decision) for side in (-1, 0, 1))
            verdicts[index] = Verdict(float(mean[0]), float(mean[1]), middle)
            undecided += [index] * (low != high or not stop_early)
    return [verdicts[index] for index in range(len(segments))]


def is_adversarial(effect: np.ndarray, controls: np.ndarray, decision: str) -> bool:
    """Two-means always finds two clusters, so the upper one counts only if it stands apart from the control group."""
    if decision == "threshold":
        return bool(effect[0] > _PAPER_FOOLING)
    if effect[0] < _LEAST_FOOLING or (effect <= np.quantile(controls, 0.75, axis=0)).all():
        return False
    samples = np.vstack([controls, effect])
    samples = (samples - samples.min(0)) / np.maximum(np.ptp(samples, axis=0), 1e-12)
    features = np.exp(-_GAMMA * ((samples[:, None] - samples) ** 2).sum(-1))
    upper = samples.sum(1) > (samples.sum(1).min() + samples.sum(1).max()) / 2
    for _ in range(20):
        if upper.all() or not upper.any():
            return False
        lower_gap, upper_gap = (((features - features[side].mean(0)) ** 2).sum(1) for side in (~upper, upper))
        upper = upper_gap < lower_gap
    return bool(upper[-1])
