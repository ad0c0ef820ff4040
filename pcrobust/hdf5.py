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

from pcrobust._storage import reading
from pcrobust.preparation import up_rotation
from pcrobust.transforms import transform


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
        up: str | None = None,
        normals: bool = False,
    ) -> None:
        import h5py

        self.paths, self.size, self.classes, self._advice = list(paths), size, classes, advice
        self._turn, self._keys = up and up_rotation(up), ("data", "normal") if normals else ("data",)
        labels, self._rows = [], []
        for path in self.paths:
            with reading(path, "HDF5 with the arrays 'data' and 'label'", advice), h5py.File(path) as file:
                data = file["data"]
                labels.append(file["label"][:].reshape(-1).astype(np.int64))
                if data.ndim != 3 or len(data) != len(labels[-1]):
                    raise ValueError(f"'data' has shape {data.shape} for {len(labels[-1])} labels")
                if normals and "normal" not in file:
                    raise ValueError("it holds no normals")
                # A compressed file is decoded a chunk of many clouds at a time, so those are read together.
                self._rows.append(data.chunks[0] if data.chunks else 8)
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
        points = torch.from_numpy(cloud.astype(np.float32))
        return transform(points, self._turn) if isinstance(self._turn, Tensor) else points, int(self.labels[index])
