"""Labelled clouds in whatever form the user holds them, as batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from pcrobust._adapter.arguments import channels_last, is_channels_first
from pcrobust._core.checks import as_tensor
from pcrobust._core.seeds import seeded_globals
from pcrobust.geometry.sampling import resize

_MOST_TRUSTED = 128
_FORMS = "a Dataset or DataLoader of (points, label), or a pair (points, labels)"


class Labelled(NamedTuple):
    """Channels-last clouds, as one (B,N,C) tensor where their sizes agree, and their labels (B,)."""

    clouds: Tensor | list[Tensor]
    labels: Tensor

    def stacked(self) -> Tensor:
        """Unequal clouds are brought to their median size."""
        if isinstance(self.clouds, Tensor):
            return self.clouds
        size = int(np.median([len(cloud) for cloud in self.clouds]))
        return torch.stack([resize(cloud, size) for cloud in self.clouds])


def as_labels(labels: Any, name: str = "labels") -> Tensor:
    try:
        values = torch.as_tensor(np.array(labels) if isinstance(labels, np.ndarray) else labels).flatten()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be class numbers, got {labels!r:.60}") from error
    if ((values < 0) | (values != values.long())).any():
        raise ValueError(f"{name} must be whole class numbers from 0, got {values[:8].tolist()}")
    return values.long()


def check_labels(labels: Tensor, classes: int) -> None:
    if (top := int(labels.max())) >= classes:
        raise ValueError(f"data has label {top}, but the model scores only {classes} classes; number them from 0")


def as_dataset(data: Any) -> Any:
    """Something that gives (points, label) pairs, by index or by iteration."""
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        points, labels = data[0], as_labels(data[1])
        if len(points) != len(labels):
            raise ValueError(f"data has {len(points)} clouds but {len(labels)} labels; give one label a cloud")
        data = (
            list(zip(points, labels)) if isinstance(points, list) else TensorDataset(as_tensor(points, "data"), labels)
        )
    if isinstance(data, str | Tensor | np.ndarray | dict) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise TypeError(f"data must be {_FORMS}, not {type(data).__name__}; open a folder with load_dataset")
    if isinstance(data, Iterator):
        raise TypeError(f"data must be {_FORMS}, which can be read more than once; wrap an iterator in list()")
    if length(data) == 0:
        raise ValueError("data is empty; it needs at least one labelled cloud")
    return data


def is_stream(data: Any) -> bool:
    return isinstance(data, DataLoader | IterableDataset) or not hasattr(data, "__getitem__")


def length(data: Any) -> int | None:
    """The number of clouds, where it can be known without reading them."""
    return None if is_stream(data) else len(data)


def fetch(data: Any, indices: Sequence[int]) -> Labelled:
    if type(data) is TensorDataset and len(data.tensors) > 1 and data.tensors[0].ndim == 3:
        points, labels = data[list(indices)][:2]
        if points[..., :3].isfinite().all():  # otherwise the slow way below names the cloud
            return Labelled(channels_last(points, name="data")[0].points, as_labels(labels))
    return _collate([data[index] for index in indices], indices)


def _collate(samples: Sequence[Any], indices: Sequence[int]) -> Labelled:
    clouds = []
    for index, sample in zip(indices, samples):
        if not isinstance(sample, tuple | list) or len(sample) < 2 or np.ndim(sample[0]) != 2:
            raise TypeError(f"data must be {_FORMS}, but item {index} is {sample!r:.60}")
        cloud = as_tensor(sample[0], f"data[{index}]")
        first = min(cloud.shape) < max(cloud.shape) > 9 and is_channels_first(cloud.shape)
        clouds.append(channels_last(cloud, first, f"data[{index}]")[0].points[0])
    labels = torch.cat([as_labels(sample[1], f"the label of data[{i}]").cpu() for i, sample in zip(indices, samples)])
    if len(labels) != len(clouds):
        raise ValueError(f"data must have one class number a cloud, got {len(labels)} for {len(clouds)} clouds")
    return Labelled(torch.stack(clouds) if len({cloud.shape for cloud in clouds}) == 1 else clouds, labels)


def _samples(stream: Any) -> Iterator[Any]:
    if not isinstance(stream, DataLoader) or stream.batch_sampler is None:
        return iter(stream)
    return (sample for batch in stream for sample in (batch if isinstance(batch, Tensor) else zip(*batch[:2])))


def batches(data: Any, size: int, order: Sequence[int] | None = None) -> Iterator[Labelled]:
    """Read one batch at a time. A DataLoader keeps its own order, sampler and workers."""
    if not is_stream(data):
        order = range(len(data)) if order is None else order
        yield from (fetch(data, order[start : start + size]) for start in range(0, len(order), size))
        return
    samples = enumerate(_samples(data))
    while chunk := list(islice(samples, size)):
        yield _collate([sample for _, sample in chunk], [index for index, _ in chunk])


def trusted_clouds(clean: Any, channels_first: bool | None) -> tuple[Tensor, bool | None]:
    """`clean` as one channels-last batch of at most 128 clouds, and the model's layout if `clean` shows it."""
    if isinstance(clean, tuple | list) and len(clean) == 2 and getattr(clean[0], "ndim", 0) == 3:
        clean = clean[0]
    if isinstance(clean, Tensor | np.ndarray):
        batch, channels_first = channels_last(clean, channels_first, "clean")
        clouds = batch.points[_spread(len(batch.points))]
    elif isinstance(clean, str | Iterator) or not (isinstance(clean, Iterable) or hasattr(clean, "__getitem__")):
        raise TypeError(f"clean must be a batch of trusted clouds or a Dataset of them, not {type(clean).__name__}")
    else:
        items = _samples(clean) if is_stream(clean) else (clean[index] for index in _spread(len(clean)))
        with seeded_globals(0):
            pairs = [(item[0] if isinstance(item, tuple | list) else item, 0) for item in islice(items, _MOST_TRUSTED)]
        clouds = _collate(pairs, range(len(pairs))).stacked() if pairs else torch.empty(0)
    if len(clouds) < 2:
        raise ValueError(f"clean must hold at least 2 clouds, and better a few dozen; got {len(clouds)}")
    return clouds.detach(), channels_first


def _spread(count: int) -> list[int]:
    """Data sets are often sorted by class, so the first few clouds would all be alike."""
    return np.random.default_rng(0).permutation(count)[:_MOST_TRUSTED].tolist()
