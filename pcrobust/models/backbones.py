"""The four published backbones, loaded from their authors' checkpoint files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pcrobust._checks import check_choice, check_int, require
from pcrobust._storage import PathLike, load_checkpoint, state_of
from pcrobust.models.transformer import PointTransformer, TransformerConfig

BACKBONES = {
    "point-mae": TransformerConfig(),
    "point-bert": TransformerConfig(patch_width=256),
    "ulip-2": TransformerConfig(patch_width=256, groups=512),
    "uni3d-b": TransformerConfig(768, 12, 12, 512, 64, patch_width=512, colour=True, eva=True, drop_path=0.2),
}

_PREFIXES = ("MAE_encoder.", "transformer_q.", "point_encoder.", "")
_RENAMES = {
    r"^(blocks|visual)\.blocks\.": "blocks.",
    r"^(reduce_dim|encoder2trans)\.": "bridge.",
    r"^visual\.fc_norm\.": "norm.",
}
_UNUSED_IN_PRETRAINING = ("cls_token", "cls_pos")


def backbone(name: str, weights: PathLike | None = None, *, groups: int | None = None) -> PointTransformer:
    """Build `"point-mae"`, `"point-bert"`, `"ulip-2"` or `"uni3d-b"`, with no CUDA extension.

    Args:
        weights: the authors' checkpoint, as a path or as `"hf://owner/repository/file"`. Nothing is unpickled, and a
            missing key is an error. Heads and text towers are ignored. Without it the weights are random.
        groups: patches a cloud. The default is 64 for Point-MAE and Point-BERT, and 512 for the others.
    """
    check_choice(name, "name", BACKBONES)
    config = BACKBONES[name] if groups is None else replace(BACKBONES[name], groups=check_int(groups, "groups"))
    if weights is None:
        return PointTransformer(config)
    state, prefix = _translate(state_of(load_checkpoint(_local(weights)), weights))
    if name == "ulip-2" and "blocks.17.norm1.weight" in state:  # the release for coloured clouds
        config = replace(config, depth=18, colour=True)
    with torch.random.fork_rng([]):
        model = PointTransformer(config)
        if prefix == "MAE_encoder.":  # masked pre-training has no class token; it starts as the authors start it
            torch.manual_seed(0)
            state = {key: 0.02 * torch.randn(1, 1, config.width) for key in _UNUSED_IN_PRETRAINING} | state
    wanted = model.state_dict()
    missing = [key for key in wanted if key not in state]
    misfits = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
    surplus = [key for key in state if key not in wanted and key.startswith(("blocks.", "bridge.", "encoder."))]
    if missing or misfits or surplus:
        problems = {"missing": missing, "of another shape": misfits, "unexpected": surplus}
        found = "; ".join(f"{len(keys)} {what}, such as {keys[0]}" for what, keys in problems.items() if keys)
        raise ValueError(f"{weights} is not a {name} checkpoint. Its keys: {found}. Check the name against the file")
    model.load_state_dict({key: state[key] for key in wanted})
    return model


def _local(weights: PathLike) -> PathLike:
    if not str(weights).startswith("hf://"):
        return weights
    if not (parts := re.fullmatch(r"hf://([^/]+/[^/]+)/(.+)", str(weights))):
        raise ValueError(f"weights must read hf://owner/repository/file, got {weights!r}")
    return require("huggingface_hub", "hub").hf_hub_download(*parts.groups())


def _translate(stored: Mapping[str, Any]) -> tuple[dict[str, Tensor], str]:
    """The authors' keys as ours. Their 1×1 convolutions are our linear layers, and EVA's three projections our one."""
    prefix = next(prefix for prefix in _PREFIXES if any(key.startswith(prefix) for key in stored))
    state = {}
    for key, value in stored.items():
        if key.startswith(prefix):
            key = key.removeprefix(prefix)
            for pattern, replacement in _RENAMES.items():
                key = re.sub(pattern, replacement, key)
            state[key] = value[..., 0] if key.startswith("encoder.") and value.ndim == 3 else value
    for block in [key.removesuffix("q_proj.bias") for key in state if key.endswith("attn.q_proj.bias")]:
        state[block + "k_proj.bias"] = torch.zeros_like(state[block + "q_proj.bias"])
        for kind in ("weight", "bias"):
            if all(f"{block}{part}_proj.{kind}" in state for part in "qkv"):
                state[f"{block}qkv.{kind}"] = torch.cat([state.pop(f"{block}{part}_proj.{kind}") for part in "qkv"])
    return state, prefix
