"""A user's model or function, from its import path."""

import os
import pkgutil
import sys
from typing import Any

from torch import nn

from pcrobust._core.storage import PathLike
from pcrobust.data.weights import load_weights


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


def load_model(spec: str, weights: PathLike | None = None, key: str | None = None) -> Any:
    """Call the factory `package.module:name` without arguments, and load `weights` into what it returns."""
    factory = resolve(spec)
    model = factory if isinstance(factory, nn.Module) else factory()
    return model if weights is None else load_weights(model, weights, key=key)
