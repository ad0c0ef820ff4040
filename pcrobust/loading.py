"""A user's model, from its import path and a checkpoint."""

import os
import pkgutil
import sys
from typing import Any

from torch import nn

from pcrobust._storage import PathLike, load_checkpoint, state_of


def resolve(spec: str) -> Any:
    """The object `package.module:name`. As with `python -m`, the current folder is searched too."""
    if ":" not in spec:
        raise ValueError(f"{spec!r} must read package.module:name, for instance my_models:build")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module, _, name = spec.partition(":")
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {spec}: {error}; run from the folder that holds it") from error


def load_model(spec: str, weights: PathLike | None = None) -> Any:
    """Call the factory `package.module:name` without arguments, and load `weights` into what it returns."""
    factory = resolve(spec)
    model = factory if isinstance(factory, nn.Module) else factory()
    return model if weights is None else load_weights(model, weights)


def load_weights(model: nn.Module, path: PathLike) -> nn.Module:
    """Load a safetensors or `torch.save` file, nested or with a `module.` prefix, without unpickling any code."""
    state, wanted = state_of(load_checkpoint(path), path), model.state_dict()
    for _ in range(2):  # a training wrapper such as Lightning's adds a prefix of its own
        if not set(state) & set(wanted) and len({key.partition(".")[0] for key in state}) == 1:
            state = {key.partition(".")[2]: value for key, value in state.items()}
    missing = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
    misfits = [key for key in state if key not in wanted or state[key].shape != wanted[key].shape]
    if missing or misfits:
        raise ValueError(
            f"{path} does not fit the model: it lacks {len(missing)} keys {missing[:2]}, and {len(misfits)} are "
            f"unexpected or of another shape {misfits[:2]}; build the model as it was built for training"
        )
    model.load_state_dict(wanted | state)
    return model
