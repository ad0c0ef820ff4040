"""Labelled clouds in HDF5 files, read from disk as they are asked for."""

import bisect
import functools
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pcrobust._core.checks import MAX_ENTRIES
from pcrobust._core.storage import FileFault, reading
from pcrobust.data.scan import check_count
from pcrobust.geometry.preparation import Direction, up_rotation
from pcrobust.geometry.transforms import transform

_MOST_CLOUDS, _VALUES_A_BLOCK = 100_000_000, 2**22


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


class HDF5Clouds(Dataset[tuple[Tensor, int]]):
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
        labels, self._rows = [], []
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
                labels.append(file["label"][:].reshape(-1).astype(np.int64))
                # A compressed file is decoded a chunk of many clouds at a time, so those are read together.
                self._rows.append(max(1, min(data.chunks[0] if data.chunks else 8, _VALUES_A_BLOCK // max(values, 1))))
        self.labels = torch.from_numpy(np.concatenate(labels))
        self._starts = [0, *accumulate(map(len, labels))]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index = range(len(self))[index]
        file = bisect.bisect_right(self._starts, index) - 1
        path, rows = self.paths[file], self._rows[file]
        block, row = divmod(index - self._starts[file], rows)
        with reading(path, "HDF5", self._advice):
            cloud = _block(path, path.stat().st_mtime_ns, block * rows, (block + 1) * rows, self.size, self._keys)[row]
        points = as_cloud(cloud)
        return transform(points, self._turn) if isinstance(self._turn, Tensor) else points, int(self.labels[index])
