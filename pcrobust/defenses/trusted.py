"""The trusted clouds that a user passes as `clean`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pcrobust._adapter.conventions import bind, discover
from pcrobust._adapter.modes import Model
from pcrobust._adapter.runner import Runner
from pcrobust._core.arguments import is_array
from pcrobust._core.clouds import Clouds
from pcrobust._core.nested import is_graph
from pcrobust._core.seeds import seeded_globals
from pcrobust.data.batches import collate, evened, is_stream, samples
from pcrobust.geometry.forms import read_clouds

_MOST_TRUSTED = 128


def read_trusted(
    model: Model,
    clean: Any,
    extras: Sequence[Any] | Mapping[str, Any],
    channels_first: bool | None,
    forward: Model | None,
    size: int | None = None,
) -> tuple[Runner, Clouds]:
    """At most 128 clouds of one size, and how the model takes them. `extras` are its further arguments."""
    if isinstance(clean, tuple | list) and len(clean) == 2 and getattr(clean[0], "ndim", 0) == 3:
        clean = clean[0]
    is_packed = isinstance(clean, tuple) and [getattr(part, "ndim", 0) for part in clean[-2:]] == [2, 1]
    if extras or is_packed:
        args, kwargs = ((), dict(extras)) if isinstance(extras, Mapping) else (extras, {})
        runner, form = bind(model, (*(clean if is_packed else [clean]), *args), kwargs, channels_first, forward, size)
        return runner, _some(form.clouds)
    if is_array(clean) or is_graph(clean) or isinstance(clean, Mapping):
        form = read_clouds(clean, channels_first)
        clouds, first = _some(form.clouds), form.call.channels_first
    elif isinstance(clean, str | Iterator) or not (isinstance(clean, Iterable) or hasattr(clean, "__getitem__")):
        raise TypeError(f"clean must be a batch of trusted clouds or a Dataset of them, not {type(clean).__name__}")
    else:
        with seeded_globals(0):
            items = samples(clean) if is_stream(clean) else (clean[index] for index in _spread(len(clean)))
            pairs = [(item, 0) if is_array(item) else item for item in islice(items, _MOST_TRUSTED)]
        _check_count(len(pairs))
        clouds, first = evened(collate(pairs, range(len(pairs)))), None
    # Read again as the model takes them, so that their fields lie as those of a later call do.
    call = discover(model, clouds, channels_first, forward, size=size, likely_first=first).call
    runner, form = bind(model, *call.arguments(clouds), call.channels_first, forward, size)
    return runner, form.clouds


def _some(clouds: Clouds) -> Clouds:
    _check_count(len(clouds))
    return evened(clouds.subset(_spread(len(clouds))))


def _check_count(count: int) -> None:
    if count < 2:
        raise ValueError(f"clean must hold at least 2 clouds, and better a few dozen; got {count}")


def _spread(count: int) -> list[int]:
    """Data sets are often sorted by class, so the first few clouds would all be alike."""
    return np.random.default_rng(0).permutation(count)[:_MOST_TRUSTED].tolist()
