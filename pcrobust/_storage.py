"""Files that users keep: written atomically, versioned, and never unpickled."""

import hashlib
import json
import os
import pickle
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "base_model", "module", "net", "cls_model")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def reading(path: PathLike, kind: str, advice: str = "") -> Iterator[None]:
    """Name the file in whatever a parser raises on a truncated or foreign one."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file{advice and '. ' + advice}")
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = "it is damaged, or holds pickled code" if isinstance(error, pickle.UnpicklingError) else str(error)
        cause = cause.strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"cannot read {path} as {kind}: {cause}{advice and '. ' + advice}") from error


def stamp(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"pcrobust.{kind}", "version": FORMAT_VERSION, **content}


def unstamp(kind: str, stamped: Mapping[str, Any]) -> dict[str, Any]:
    content = dict(stamped)
    if content.pop("format", None) != f"pcrobust.{kind}":
        raise ValueError(f"it is not a pcrobust {kind}")
    if (version := content.pop("version")) != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {FORMAT_VERSION}; upgrade pcrobust")
    return content


def save_json(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(stamp(kind, content)) + "\n", encoding="utf-8")


def load_json(path: PathLike, kind: str) -> dict[str, Any]:
    with reading(path, f"a {kind}"):
        return unstamp(kind, json.loads(Path(path).read_bytes()))


def save_tensors(path: PathLike, kind: str, tensors: Mapping[str, Tensor], content: Mapping[str, Any]) -> None:
    from safetensors.torch import save

    copies = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(save(copies, {"pcrobust": json.dumps(stamp(kind, content))}))


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import safe_open

    with reading(path, f"a {kind}"), safe_open(path, "pt") as file:
        content = unstamp(kind, json.loads((file.metadata() or {}).get("pcrobust", "{}")))
        return {name: file.get_tensor(name).clone() for name in file.keys()}, content  # noqa: SIM118


def load_checkpoint(path: PathLike) -> Any:
    """A safetensors or `torch.save` file. Research checkpoints also hold options and NumPy scalars, which are inert."""
    import argparse

    import numpy as np
    from safetensors.torch import load_file

    scalar = np.float64(0).__reduce__()[0]
    inert: list[Any] = [argparse.Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar")]
    inert += [type(np.dtype(code)) for code in "efdil?"]
    with reading(path, "a checkpoint", "If it was downloaded, download it again"):
        if Path(path).suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(inert):
            return torch.load(path, map_location="cpu", weights_only=True)


def state_of(checkpoint: Any, path: PathLike) -> dict[str, Tensor]:
    """The weights in a checkpoint, however deeply they are nested, without the prefixes that wrappers add."""
    found = []

    def visit(value: Any, name: str) -> None:
        if isinstance(value, Mapping) and "optim" not in name.lower():
            tensors = {key: item for key, item in value.items() if isinstance(item, Tensor) and isinstance(key, str)}
            found.append((sum(tensor.numel() for tensor in tensors.values()), name in _STATE_KEYS, tensors))
            for key, item in value.items():
                visit(item, str(key))

    visit(checkpoint, "")
    size, _, state = max(found, key=lambda entry: (entry[0] > 1 and entry[1], entry[0]), default=(0, False, {}))
    if not size:
        raise ValueError(f"{path} holds no weights; save them with torch.save(model.state_dict(), path)")
    return {re.sub(r"^((module|_orig_mod)\.)+", "", key): value for key, value in state.items()}


def digest(state: Mapping[str, Any]) -> str:
    """Of a state dict, the same on every device."""
    hashed = hashlib.sha256()
    for name, value in sorted(state.items()):
        if isinstance(value, Tensor):
            hashed.update(
                name.encode() + value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            )
    return hashed.hexdigest()
