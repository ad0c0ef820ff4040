"""CPU kernels for the kNN graph."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel

IMPULSES = 32  # filtered together; a constant, so that their sums stay in vector registers


@kernel
def symmetric_graph(neighbors: ndarray) -> tuple[ndarray, ndarray]:
    """The union-symmetrised graph, as CSR `(columns, starts)`."""
    count, k = neighbors.shape
    listed = neighbors.astype(np.int32)
    one_way, degrees = np.empty((count, k), np.bool_), np.full(count, k)
    for i in range(count):
        for rank in range(k):
            j, found = np.uint64(listed[i, rank]), np.int32(0)
            for other in range(k):
                found = np.int32(found + (listed[j, other] == np.int32(i)))
            one_way[i, rank] = found == 0
            degrees[j] += found == 0
    starts = np.concatenate((np.zeros(1, np.int64), degrees.cumsum()))
    columns, ends = np.empty(starts[-1], np.int32), starts[:-1] + k
    for i in range(count):
        for rank in range(k):
            j = columns[starts[i] + rank] = listed[i, rank]
            if one_way[i, rank]:
                columns[ends[j]] = i
                ends[j] += 1
    return columns, starts


@kernel
def _column(columns: ndarray, edge: int, stop: int, beyond: int) -> np.uint64:
    return np.uint64(columns[np.uint64(edge)] if edge < stop else beyond)


@kernel
def _aligned_zeros(rows: int) -> ndarray:
    """(rows,32) that starts on a cache line. Vector loads across two lines would cost a third more."""
    room = np.zeros((rows + 1) * IMPULSES, np.float32)
    skip = -np.int64(room.ctypes.data) % 64 // room.itemsize
    return room[skip : skip + rows * IMPULSES].reshape(rows, IMPULSES)


@kernel
def chebyshev(columns: ndarray, starts: ndarray, centres: ndarray, coefficients: ndarray) -> ndarray:
    """Σ cₘ Tₘ(L − I) applied to an impulse at each of up to 32 centres: (N,32). Unreached rows are skipped.

    It runs on D^(−½)·x, for which a step is a plain mean over the neighbours.
    """
    count, degrees = len(starts) - 1, starts[1:] - starts[:-1]
    older, newer, total = _aligned_zeros(count + 1), _aligned_zeros(count + 1), _aligned_zeros(count)
    reached = np.full(count, len(coefficients))
    for column, centre in enumerate(centres):
        newer[centre, column], reached[centre] = degrees[centre] ** -0.5, 0
        total[centre, column] = coefficients[0] * newer[centre, column]
    sums = _aligned_zeros(1)[0]
    for order in range(1, len(coefficients)):
        coefficient = np.float32(coefficients[order])
        for i in range(count):
            if reached[i] == order - 1:
                for edge in range(starts[i], starts[i + 1]):
                    j = np.uint64(columns[edge])
                    reached[j] = min(reached[j], order)
        for i in range(count):
            if reached[i] > order:
                continue
            stop, factor = starts[i + 1], np.float32((-1 if order == 1 else -2) / degrees[i])
            for edge in range(starts[i], stop, 6):  # past the row's end, the last row's zeros are added
                a, b = _column(columns, edge, stop, count), _column(columns, edge + 1, stop, count)
                c, d = _column(columns, edge + 2, stop, count), _column(columns, edge + 3, stop, count)
                e, f = _column(columns, edge + 4, stop, count), _column(columns, edge + 5, stop, count)
                for at in range(IMPULSES):
                    sums[at] += (newer[a, at] + newer[b, at] + newer[c, at]) + (
                        newer[d, at] + newer[e, at] + newer[f, at]
                    )
            for at in range(IMPULSES):
                older[i, at], sums[at] = factor * sums[at] - older[i, at], 0
                total[i, at] += coefficient * older[i, at]
        older, newer = newer, older
    for i in range(count):
        root = np.float32(np.sqrt(degrees[i]))
        for at in range(IMPULSES):
            total[i, at] *= root
    return total


@kernel
def label_components(neighbors: ndarray, k: int, among: ndarray) -> ndarray:
    """Union-find. A component is labelled by its lowest index."""
    roots = np.arange(len(neighbors))
    for i in range(len(neighbors)):
        for j in neighbors[i, : k * among[i]]:
            a, b = i, j if among[j] else i
            while roots[a] != roots[b]:  # Rem's algorithm: splice the higher path into the lower on the way up
                a, b = (a, b) if roots[a] > roots[b] else (b, a)
                above, roots[a] = int(roots[a]), roots[b]
                a = above
    for i in range(len(roots)):
        roots[i] = roots[roots[i]]
    return roots
