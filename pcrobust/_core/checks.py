"""Input checks, and the conversions that let every function take one cloud or a batch, a tensor or an array."""

import importlib
import os
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Points = Tensor | np.ndarray

MAX_POINTS = 20_000_000
MAX_CHANNELS = 64
MAX_BYTES = 4 * 2**30  # of one point file
MAX_ENTRIES = 2_000_000_000  # of any one result, such as B·N·k neighbours
MAX_COORDINATE = 1e15  # squared distances stay finite in float32


class Batch(NamedTuple):
    """Checked (B,N,C) points, and the form in which the caller gave them."""

    points: Tensor
    single: bool
    numpy: bool

    @property
    def xyz(self) -> Tensor:
        return widen(self.points[..., :3])

    def restore(self, result: Tensor) -> Any:
        """Give a batched result the caller's form."""
        result = result[0] if self.single else result
        return result.detach().numpy() if self.numpy else result


def widen(values: Tensor) -> Tensor:
    """Geometry is never computed in half precision."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def to_host(values: Tensor) -> np.ndarray:
    return widen(values).numpy(force=True)


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
        return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))
    kind = f"an array of {values.dtype}" if isinstance(values, np.ndarray) else type(values).__name__
    fix = "read a file with read_points" if isinstance(values, str | os.PathLike) else "convert it with numpy.asarray"
    raise TypeError(f"{name} must be a tensor or a NumPy array of numbers, not {kind}; {fix}")


def as_batch(points: Any, name: str = "points") -> Batch:
    """Check channels-last points. Integer coordinates are read as float64, which holds them exactly."""
    tensor = as_tensor(points, name)
    shape = tuple(tensor.shape)
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold real coordinates, not {tensor.dtype}")
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must have shape (N, C) or (B, N, C), got {shape}")
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty, with shape {shape}; every cloud needs at least one point")
    count, channels = shape[-2:]
    if not 3 <= channels <= MAX_CHANNELS or (channels > 16 and channels > count >= 3):
        raise ValueError(
            f"{name} must have xyz first on its last axis and at most {MAX_CHANNELS} channels, got shape {shape}; "
            "if it is channels-first, pass its transpose"
        )
    if count > MAX_POINTS:
        raise ValueError(f"{name} has {count:,} points in a cloud, and the limit is {MAX_POINTS:,}; subsample it")
    batch = tensor if tensor.is_floating_point() else tensor.double()
    batch = batch[None] if tensor.ndim == 2 else batch
    check_finite(batch if channels == 3 else batch[..., :3], name)
    return Batch(batch, tensor.ndim == 2, isinstance(points, np.ndarray))


def check_finite(xyz: Tensor, name: str) -> None:
    if torch.compiler.is_compiling():
        return
    # NumPy on the CPU, because torch would wake its threads, which then spin on the cores that our kernels need.
    values: Any = to_host(xyz) if xyz.is_cpu else xyz.detach()
    if not float(abs(values).max()) <= MAX_COORDINATE:
        cloud, row = (~(xyz.double().abs() <= MAX_COORDINATE)).any(-1).nonzero()[0].tolist()
        raise ValueError(
            f"{name}: cloud {cloud} has {xyz[cloud, row].tolist()} at point {row}; coordinates must be finite "
            f"(no NaN or inf) and within ±{MAX_COORDINATE:g}. Drop such rows: cloud[cloud.isfinite().all(-1)]"
        )


def check_int(value: Any, name: str, low: int = 1, high: int | None = None, why: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        rule = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {rule}{why and f' ({why})'}, got {value}")
    return int(value)


def check_real(value: Any, name: str, low: float = 0.0, high: float = 1e15) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_options(options: Collection[str], known: Collection[str], owner: str) -> None:
    if unknown := set(options) - set(known):
        raise TypeError(f"{owner} has no option {sorted(unknown)}; its options are {sorted(known)}")


def check_entries(entries: int, fix: str) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(f"the result would hold {entries:,} values, and the limit is {MAX_ENTRIES:,}; {fix}")


def require(module: str, extra: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f'this needs {package}: run pip install {package}, or pip install ".[{extra}]" in a clone of pcrobust'
        ) from error
