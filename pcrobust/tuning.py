"""What all ways of adapting a pre-trained transformer share: the backbone's protocol, freezing, and adapter files."""

import copy
from collections.abc import Iterable
from typing import Any, Protocol, Self

from torch import Tensor, nn

from pcrobust._checks import check_int
from pcrobust._storage import PathLike, digest, load_tensors, save_tensors
from pcrobust.models.layers import head
from pcrobust.models.transformer import pool_tokens


class Backbone(Protocol):
    """An `nn.Module` with these four members can be adapted."""

    width: int
    blocks: Any  # a sequence of modules, each from tokens (B,T,width) to the same
    norm: Any  # the module applied after the last block

    def embed(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """From (B,N,C) points to tokens, the class token first, and positions to add before every block, or `None`."""


class Tuned(nn.Module):
    """A copy of a backbone under a new head. Subclasses say what happens around each block."""

    def __init__(self, backbone: Backbone, num_classes: int, frozen: bool = True, pooled: int = 2) -> None:
        super().__init__()
        lacking = [name for name in ("width", "blocks", "norm", "embed") if not hasattr(backbone, name)]
        if lacking or not isinstance(backbone, nn.Module):
            raise TypeError(f"backbone must be an nn.Module that follows pcrobust.Backbone, but it lacks {lacking}")
        self.backbone: Any = copy.deepcopy(backbone).requires_grad_(not frozen)
        self.head = head(pooled * backbone.width, 256, check_int(num_classes, "num_classes"))
        self.frozen = ["backbone"] * frozen
        self.settings: dict[str, Any] = {}

    def thaw(self, *names: str, kinds: tuple[type[nn.Module], ...] = ()) -> None:
        """Train the backbone's weights under these `names`, if it has any, and its modules of these `kinds`."""
        named = [getattr(self.backbone, name, None) for name in names]
        for part in (*named, *(module for module in self.backbone.modules() if isinstance(module, kinds))):
            if isinstance(part, nn.Module | nn.Parameter):
                part.requires_grad_(True)

    def ready(self) -> Self:
        """New parts join the backbone on its device, and in its precision."""
        like = next(self.backbone.parameters())
        for name, tensor in self.state_dict(keep_vars=True).items():
            if name.partition(".")[0] not in ("backbone", *self.frozen) and tensor.is_floating_point():
                tensor.data = tensor.data.to(like.dtype)
        return self.to(like.device).train()

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in eval mode, so that their statistics do not drift."""
        super().train(mode)
        for name in self.frozen:
            getattr(self, name).eval()
        return self

    def run_block(self, depth: int, tokens: Tensor, context: Any) -> Tensor:
        return self.backbone.blocks[depth](tokens)

    def encode(self, tokens: Tensor, positions: Tensor | None, context: Any = None) -> Tensor:
        for depth in range(len(self.backbone.blocks)):
            tokens = self.run_block(depth, tokens if positions is None else tokens + positions, context)
        return self.backbone.norm(tokens)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(pool_tokens(self.encode(*self.backbone.embed(points))))

    def _states(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The state of the frozen backbone, and everything else."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        state = self.state_dict()
        fixed = {key for key in state if "backbone" in self.frozen and key.startswith("backbone.")} - trained
        return {key: state[key] for key in fixed}, {key: value for key, value in state.items() if key not in fixed}

    def save_adapter(self, path: PathLike) -> None:
        """Write everything but the frozen backbone as safetensors."""
        fixed, adapter = self._states()
        save_tensors(path, "adapter", adapter, {"backbone": digest(fixed), "settings": self._settings()})

    def load_adapter(self, path: PathLike) -> Self:
        """Read what `save_adapter` wrote. Nothing is changed unless the backbone and the settings are the same."""
        stored, content = load_tensors(path, "adapter")
        fixed, adapter = self._states()
        if content["settings"] != self._settings() or _shapes(stored.items()) != _shapes(adapter.items()):
            odd = sorted(_shapes(stored.items()) ^ _shapes(adapter.items()))[:2]
            raise ValueError(
                f"{path} was saved from {content['settings']}, and does not fit {self._settings()}"
                f"{f' (for instance {odd})' if odd else ''}; build the model as it was built for training"
            )
        if content["backbone"] != digest(fixed):
            raise ValueError(f"{path} was trained on another backbone; load the same pre-trained weights first")
        self.load_state_dict(fixed | stored)
        return self

    def _settings(self) -> dict[str, Any]:
        groups = getattr(getattr(self.backbone, "config", None), "groups", None)
        return {"method": type(self).__name__, "groups": groups, **self.settings}


def _shapes(state: Iterable[tuple[str, Tensor]]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(value.shape)) for name, value in state}
