"""What all ways of adapting a pre-trained transformer share: the backbone's protocol, freezing, and adapter files."""

import copy
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from pcrobust._core.checks import check_int
from pcrobust._core.storage import PathLike, digest, load_tensors, save_tensors
from pcrobust.data.weights import fit_weights
from pcrobust.models.layers import head
from pcrobust.models.transformer import pool_tokens

_HALVES = (torch.float16, torch.bfloat16)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._BatchNorm)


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
        self.half_precision: torch.dtype | None = None

    def thaw(self, *names: str, kinds: tuple[type[nn.Module], ...] = ()) -> None:
        """Train the backbone's weights under these `names`, if it has any, and its modules of these `kinds`."""
        named = [getattr(self.backbone, name, None) for name in names]
        for part in (*named, *(module for module in self.backbone.modules() if isinstance(module, kinds))):
            if isinstance(part, nn.Module | nn.Parameter):
                part.requires_grad_(True)

    def ready(self) -> Self:
        """New parts join the backbone on its device, and in its precision.

        Half precision would round away small updates, so there trained weights and norms are float32, under autocast.
        """
        like = next(self.backbone.parameters())
        self.half_precision = like.dtype if like.dtype in _HALVES else None
        dtype = torch.promote_types(like.dtype, torch.float32)
        for name, part in self.named_modules():
            root, weights = name.partition(".")[0], list(part.parameters(recurse=False))
            is_widened = root not in self.frozen or (root == "backbone" and isinstance(part, _NORMS))
            for tensor in (*weights, *part.buffers(recurse=False)):
                if tensor.is_floating_point() and (is_widened or tensor.requires_grad):
                    tensor.data = tensor.data.to(dtype)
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

    def scores(self, points: Tensor) -> Tensor:
        return self.head(pool_tokens(self.encode(*self.backbone.embed(points))))

    def forward(self, points: Tensor) -> Tensor:
        if self.half_precision is None:
            return self.scores(points)
        with torch.autocast(points.device.type, self.half_precision):
            return self.scores(points.float()).to(self.half_precision)

    def _states(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The state of the frozen backbone, and everything else."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        state = self.state_dict()
        fixed = {key for key in state if "backbone" in self.frozen and key.startswith("backbone.")} - trained
        given = {key: state[key] for key in fixed}
        if self.half_precision:  # as the user's backbone had it
            given |= {key: value.to(self.half_precision) for key, value in given.items() if value.is_floating_point()}
        return given, {key: value for key, value in state.items() if key not in fixed}

    def save_adapter(self, path: PathLike) -> None:
        """Write everything but the frozen backbone as safetensors."""
        fixed, adapter = self._states()
        save_tensors(path, "adapter", adapter, {"backbone": digest(fixed), "settings": self._settings()})

    def load_adapter(self, path: PathLike) -> Self:
        """Read what `save_adapter` wrote. Nothing is changed unless the backbone and the settings are the same."""
        stored, content = load_tensors(path, "adapter")
        fixed, adapter = self._states()
        if content["settings"] != self._settings() or len(stored) != len(adapter):
            raise ValueError(
                f"{path} has {len(stored)} weights of {content['settings']}, and does not fit the {len(adapter)} of "
                f"{self._settings()}; build the model as it was built for training"
            )
        if content["backbone"] != digest(fixed):
            raise ValueError(f"{path} was trained on another backbone; load the same pre-trained weights first")
        fit_weights(self, fixed | stored, path)
        return self

    def _settings(self) -> dict[str, Any]:
        groups = getattr(getattr(self.backbone, "config", None), "groups", None)
        return {"method": type(self).__name__, "groups": groups, **self.settings}
