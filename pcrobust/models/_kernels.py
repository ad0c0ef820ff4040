"""CPU kernels for edge convolutions, where torch's `topk` and gathering would take most of the time."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel


@kernel
def lowest(rows: ndarray, k: int) -> ndarray:
    """The columns of the `k` lowest values of each row."""
    count = rows.shape[1]
    groups = min(max(32, 2 * k), count)
    found, minima = np.zeros((len(rows), k), np.int64), np.empty(groups, rows.dtype)
    columns, values = np.empty(count + 1, np.int64), np.empty(count, rows.dtype)
    for index, row in enumerate(rows):
        minima[:] = row[:groups]
        for start in range(groups, count - groups + 1, groups):
            part = row[start : start + groups]
            for group in range(groups):
                minima[group] = min(minima[group], part[group])
        # At least k values are as low as the k-th of these minima, and few others are.
        bound = minima.max()
        for minimum in minima:
            below = 0
            for group in range(groups):
                below += minima[group] <= minimum
            bound = min(bound, minimum if below >= k else bound)
        left = 0
        for column in range(count):
            columns[np.uint64(left)] = column
            left += row[column] <= bound
        for place in range(left):
            values[place] = row[columns[place]]
        if left > 8 * k:  # repeated points
            found[index] = columns[np.argsort(values[:left], kind="mergesort")[:k]]
            continue
        for place in range(left):
            rank = 0
            for other in range(left):
                rank += (values[other] < values[place]) | ((values[other] == values[place]) & (other < place))
            if rank < k:
                found[index, rank] = columns[place]
    return found


@kernel
def strongest(features: ndarray, neighbors: ndarray) -> tuple[ndarray, ndarray]:
    """For each point and channel of `features` (B,N,C), the highest value among its neighbours, and whose it is."""
    maxima, winners = np.full(features.shape, -np.inf, features.dtype), np.zeros(features.shape, np.int32)
    last = neighbors.shape[2] - 1
    for cloud in range(len(features)):
        rows, graph = features[cloud], neighbors[cloud].astype(np.int32)
        for i in range(len(rows)):
            near, best, owners = graph[i], maxima[cloud, i], winners[cloud, i]
            for j in range(0, last + 1, 4):  # four at a time stay in registers
                four = near[j], near[min(j + 1, last)], near[min(j + 2, last)], near[min(j + 3, last)]
                for at in range(len(best)):
                    value, owner = best[at], owners[at]
                    for neighbor in four:
                        other = rows[np.uint32(neighbor), at]
                        owner, value = neighbor if other > value else owner, max(value, other)
                    best[at], owners[at] = value, owner
    return maxima, winners
