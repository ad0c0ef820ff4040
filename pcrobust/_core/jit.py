"""The decorator of every CPU kernel. Modules that use it are imported on first use, since Numba is slow to load."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no writable folder for the cache: compile in each process
        return numba.njit(function, nogil=True, error_model="numpy")
