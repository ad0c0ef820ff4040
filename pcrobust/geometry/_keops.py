"""Nearest neighbours through KeOps, which is imported on first use and may fail in many ways."""

import os
import threading

from torch import Tensor

_COMPILING = threading.Lock()  # KeOps has no lock around its cache


def nearest_indices(points: Tensor, queries: Tensor, k: int) -> Tensor:
    """(B,M,k) indices. The caller rules out what KeOps gets silently wrong: empty clouds, NaN, and k > N."""
    for variable in ("KEOPS_VERBOSE", "PYKEOPS_VERBOSE"):
        os.environ.setdefault(variable, "0")
    with _COMPILING:
        from pykeops.torch import Genred

        # Each new k compiles for seconds, so nearby values share a kernel. The spare columns are cut off.
        reduction = Genred("SqDist(x, y)", ["x = Vi(3)", "y = Vj(3)"], "ArgKMin", axis=1, opt_arg=-(-k // 8) * 8)
        # Left to itself, KeOps moves CPU tensors to any GPU that it finds.
        found = reduction(queries.contiguous(), points.contiguous(), backend="GPU" if points.is_cuda else "CPU")
    return found.reshape(*queries.shape[:2], -1)[..., :k].long()
