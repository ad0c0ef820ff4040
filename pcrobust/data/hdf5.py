"""Labelled clouds in HDF5 files, read from disk as they are asked for."""

import bisect
import functools
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcrobust._core.checks import MAX_ENTRIES
from pcrobust._core.storage import FileFault, reading
from pcrobust.data.dataset import CloudDataset
from pcrobust.data.scan import check_count
from pcrobust.geometry.preparation import Direction, up_rotation
from pcrobust.geometry.transforms import transform

_MOST_CLOUDS, _VALUES_A_BLOCK = 100_000_000, 2**22
_PART_KEYS = ("pid", "seg", "part", "parts")


def as_cloud(values: np.ndarray) -> Tensor:
    """In float32, unless that would blur a cloud far from the origin."""
    xyz = values[:, :3].astype(np.float64)
    is_far = values.dtype.str[1:] not in ("f2", "f4") and np.abs(xyz).max() > 100 * np.ptp(xyz, axis=0).max()
    return torch.from_numpy(values.astype(np.float64 if is_far else np.float32))


@functools.lru_cache(maxsize=48)
def _block(path: Path, modified: int, start: int, stop: int, size: int | None, keys: tuple[str, ...]) -> np.ndarray:
    import h5py

    with h5py.File(path) as file:
        return np.concatenate([file[key][start:stop, :size] for key in keys], -1)


class HDF5Clouds(CloudDataset):
    """The `data` (n,N,C) and `label` arrays of some files. `size` takes at most so many points of each, the first."""

    def __init__(
        self,
        paths: Sequence[Path],
        size: int | None,
        classes: Sequence[str] | None,
        advice: str,
        up: Direction | None = None,
        normals: bool = False,
    ) -> None:
        import h5py

        self.paths, self.size, self.classes, self._advice = list(paths), size, classes, advice
        self._turn = None if up is None else up_rotation(up)
        self._keys = ("data", "normal") if normals else ("data",)
        labels, self._rows, self._part_keys = [], [], []
        for path in self.paths:
            with reading(path, "HDF5", advice), h5py.File(path) as file:
                if lacking := [key for key in ("label", *self._keys) if key not in file]:
                    raise FileFault(f"it has no array {lacking[0]!r}, only {list(file)}")
                data = file["data"]
                if data.ndim != 3 or len(data) != file["label"].size:
                    raise FileFault(f"'data' has shape {data.shape} for {file['label'].size} labels")
                if (
                    len(data) > _MOST_CLOUDS
                    or (values := check_count(max(data.shape[1:])) * min(data.shape[1:])) > MAX_ENTRIES
                ):
                    raise FileFault(f"'data' has shape {data.shape}, which is past the limit")
                self._part_keys.append([key for key in _PART_KEYS if key in file][:1])
                labels.append(file["label"][:].reshape(-1).astype(np.int64))
                # A compressed file is decoded a chunk of many clouds at a time, so those are read together.
                self._rows.append(max(1, min(data.chunks[0] if data.chunks else 8, _VALUES_A_BLOCK // max(values, 1))))
        self.labels = torch.from_numpy(np.concatenate(labels))
        self._starts = [0, *accumulate(map(len, labels))]

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        index = range(len(self))[index]
        file = bisect.bisect_right(self._starts, index) - 1
        path, rows = self.paths[file], self._rows[file]
        block, row = divmod(index - self._starts[file], rows)
        place = path, path.stat().st_mtime_ns, block * rows, (block + 1) * rows, self.size
        with reading(path, "HDF5", self._advice):
            if self.gives_parts and not self._part_keys[file]:
                raise FileFault(f"it has no labels for its points, in an array such as {_PART_KEYS[0]!r}")
            points = as_cloud(_block(*place, self._keys)[row])
            parts = [_block(*place, (key,))[row].astype(np.int64) for key in self._part_keys[file] * self.gives_parts]
        points = points if self._turn is None else transform(points, self._turn)
        return points, int(self.labels[index]), *map(torch.from_numpy, parts)
