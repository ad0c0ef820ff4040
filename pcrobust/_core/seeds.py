"""Seeds and generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pcrobust._core.checks import check_int


def resolve_seed(seed: int | None) -> int:
    """Without a seed, draw one from torch's generator, so that `torch.manual_seed` governs us too."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else check_int(seed, "seed", 0, 2**64 - 1)


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators that a user's code may draw from, and put their states back afterwards."""
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    states = [generator.get_state() for generator in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
