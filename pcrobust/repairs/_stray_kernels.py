"""CPU kernels for the stray scorer."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel

WIDTH = 32  # of the scorer's state; a constant, so that a state stays in vector registers
NEAREST = 4
_BLOCK = 64  # rows a product: for more, BLAS would start threads of its own, which fight torch's


@kernel
def agreement(xyz: ndarray, neighbors: ndarray, centres: ndarray, normals: ndarray) -> ndarray:
    """(4,N): the mean height over the neighbours' planes, the mean |cosine| with their normals, how many of them
    list the point in turn, and how many points list it at all, both as a share of k."""
    count, k = neighbors.shape
    found = np.zeros((4, count))
    for i in range(count):
        for j in neighbors[i]:
            height = cosine = 0.0
            for axis in range(3):
                height += (xyz[i, axis] - centres[j, axis]) * normals[j, axis]
                cosine += normals[i, axis] * normals[j, axis]
            mutual = 0
            for rank in range(k):
                mutual += neighbors[j, rank] == i
            found[0, i] += abs(height)
            found[1, i] += abs(cosine)
            found[2, i] += mutual
            found[3, j] += 1
    return found / k


@kernel
def rectified(inputs: ndarray, weights: ndarray, bias: ndarray) -> ndarray:
    """ReLU(inputs @ weights + bias)."""
    outputs = np.empty((len(inputs), WIDTH), np.float32)
    for start in range(0, len(inputs), _BLOCK):
        np.dot(inputs[start : start + _BLOCK], weights, outputs[start : start + _BLOCK])
    for i in range(len(outputs)):
        for at in range(WIDTH):
            outputs[i, at] = max(outputs[i, at] + bias[at], np.float32(0))
    return outputs


@kernel
def exchange(states: ndarray, neighbors: ndarray, local: ndarray, whole: ndarray, bias: ndarray) -> ndarray:
    """Add to each state a layer over it, the mean of its 4 nearest, the mean of its next 12, and the mean of all."""
    total = np.zeros(WIDTH)
    for i in range(len(states)):
        for at in range(WIDTH):
            total[at] += states[i, at]
    bias = bias + (total / len(states)).astype(np.float32) @ whole
    updated, joined = states.copy(), np.empty((_BLOCK, 3 * WIDTH), np.float32)
    for start in range(0, len(states), _BLOCK):
        rows = min(_BLOCK, len(states) - start)
        for row in range(rows):
            joined[row] = 0
            for at in range(WIDTH):
                joined[row, at] = states[start + row, at]
            for rank in range(0, neighbors.shape[1], NEAREST):
                listed = neighbors[start + row]
                a, b, c, d = listed[rank], listed[rank + 1], listed[rank + 2], listed[rank + 3]
                share = np.float32(1 / (neighbors.shape[1] - NEAREST if rank else NEAREST))
                sums = joined[row, 2 * WIDTH if rank else WIDTH :]
                for at in range(WIDTH):
                    sums[at] += share * ((states[a, at] + states[b, at]) + (states[c, at] + states[d, at]))
        change = rectified(joined[:rows], local, bias)
        for row in range(rows):
            for at in range(WIDTH):
                updated[start + row, at] += change[row, at]
    return updated
