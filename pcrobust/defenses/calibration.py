"""What a defense learns from trusted clouds. It is kept as buffers, so that it is saved and moved with the defense."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pcrobust._adapter.runner import Runner
from pcrobust._core.clouds import Clouds
from pcrobust._core.storage import VERSIONS, check_version
from pcrobust.defenses.attention import attention_if_any
from pcrobust.defenses.suspects import Search, find_suspects
from pcrobust.defenses.transplant import Panel, Trial, make_panel
from pcrobust.geometry.ordering import shuffled_order
from pcrobust.geometry.surface import map_surfaces
from pcrobust.repairs import filling, pose, smoothing, strays


class Limits(NamedTuple):
    """The evidence beyond which a cloud is unlike a clean one."""

    contamination: float = strays.CONTAMINATION
    detached: float = 0.0  # the share of the points in foreign-looking clusters
    gain: float = pose.GAIN
    noise: float = smoothing.NOISE
    size: float = filling.USUAL_SIZE
    suspicion: float = np.inf


class Calibration(nn.Module):
    limit_values: Tensor
    hosts: Tensor
    log_probs: Tensor
    controls: Tensor
    version: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("limit_values", *Panel._fields):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("version", torch.tensor(VERSIONS["calibration"]))

    @property
    def limits(self) -> Limits:
        return Limits(*self.limit_values.tolist())

    @property
    def panel(self) -> Panel | None:
        return Panel(self.hosts, self.log_probs, self.controls) if len(self.hosts) else None

    def fit(self, runner: Runner, clouds: Clouds, search: Search, trial: Trial) -> None:
        with torch.inference_mode(False):
            clouds = clouds.take(shuffled_order(clouds, seed=0)).to(runner.device)
            clouds = clouds.with_points(clouds.points.detach().clone())
            maps, log_probs = attention_if_any(runner, clouds)
            self.hosts, self.log_probs, self.controls = make_panel(runner, clouds, maps, log_probs, trial)
            self.limit_values = torch.tensor(_fit_limits(clouds, maps, search), device=clouds.points.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **kwargs: Any) -> None:
        check_version("calibration", int(state_dict.setdefault(prefix + "version", torch.tensor(1))))
        # The stored calibration may come from another number of clouds.
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _fit_limits(clouds: Clouds, maps: Tensor, search: Search) -> Limits:
    """A limit rises where clean clouds would exceed it. It never falls: a few dozen clouds are too few for that."""
    surfaces = map_surfaces(lambda surface: surface, clouds)
    strengths = find_suspects(clouds, maps, search, beyond=np.inf).strengths.tolist()
    size = float(np.median([len(surface) for surface in surfaces]))
    evidence = [
        (
            strays.contamination(strays.stray_scores(surface)),
            strays.find_detached(surface)[0].mean(),
            pose.find_pose(surface).gain,
            smoothing.noise_level(surface),
            strength,
        )
        for surface, strength in zip(surfaces, strengths)
        if surface.usable
    ]
    if not evidence:
        return Limits(size=size)
    *usual, suspicion = np.quantile(evidence, 0.85, axis=0).tolist()
    contamination, detached, gain, noise = map(max, usual, Limits()[:4])
    return Limits(contamination, detached, gain, noise, size, suspicion)
