"""CPU kernels for the kNN graph."""

import numpy as np
from numpy import ndarray

from pcrobust._jit import kernel


@kernel
def normalized_adjacency(neighbors: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """D^(−½) A D^(−½) of the union-symmetrised graph, as CSR `(values, columns, starts)`."""
    count, k = neighbors.shape
    listed = neighbors.astype(np.int32)
    one_way, degrees = np.empty((count, k), np.bool_), np.full(count, k)
    for i in range(count):
        for rank in range(k):
            j, found = listed[i, rank], 0
            for other in listed[j]:
                found += other == i
            one_way[i, rank] = found == 0
            degrees[j] += found == 0
    starts = np.concatenate((np.zeros(1, np.int64), degrees.cumsum()))
    values, columns, ends = np.empty(starts[-1]), np.empty(starts[-1], np.int32), starts[:-1] + k
    scale = 1 / np.sqrt(degrees)
    for i in range(count):
        for rank in range(k):
            j = listed[i, rank]
            values[starts[i] + rank], columns[starts[i] + rank] = scale[i] * scale[j], j
            if one_way[i, rank]:
                values[ends[j]], columns[ends[j]] = scale[i] * scale[j], i
                ends[j] += 1
    return values, columns, starts


@kernel
def _edge(values: ndarray, columns: ndarray, edge: int, stop: int) -> tuple[np.uint64, np.float32]:
    """Past the end of a row, its last edge with no weight."""
    last = np.uint64(min(edge, stop - 1))
    return np.uint64(columns[last]), np.float32(values[last] * (edge < stop))


@kernel
def chebyshev(values: ndarray, columns: ndarray, starts: ndarray, centres: ndarray, coefficients: ndarray) -> ndarray:
    """Σ cₘ Tₘ(L − I) applied to an impulse at each centre: (N, centres). Rows that nothing has reached are skipped."""
    count, width = len(starts) - 1, len(centres)
    older, newer = np.zeros((count, width), np.float32), np.zeros((count, width), np.float32)
    total, reached = np.zeros((count, width), np.float32), np.full(count, len(coefficients))
    for column, centre in enumerate(centres):
        newer[centre, column], total[centre, column], reached[centre] = 1, coefficients[0], 0
    sums = np.empty(width, np.float32)
    for order in range(1, len(coefficients)):
        factor, coefficient = -1.0 if order == 1 else -2.0, np.float32(coefficients[order])
        for i in range(count):
            if reached[i] == order - 1:
                for j in columns[starts[i] : starts[i + 1]]:
                    reached[j] = min(reached[j], order)
        for i in range(count):
            if reached[i] > order:
                continue
            sums[:] = 0
            for edge in range(starts[i], starts[i + 1], 4):  # four at a time, so that `sums` is rewritten less often
                a, wa = _edge(values, columns, edge, starts[i + 1])
                b, wb = _edge(values, columns, edge + 1, starts[i + 1])
                c, wc = _edge(values, columns, edge + 2, starts[i + 1])
                d, wd = _edge(values, columns, edge + 3, starts[i + 1])
                for at in range(width):
                    sums[at] += (wa * newer[a, at] + wb * newer[b, at]) + (wc * newer[c, at] + wd * newer[d, at])
            for at in range(width):
                older[i, at] = np.float32(factor) * sums[at] - older[i, at]
                total[i, at] += coefficient * older[i, at]
        older, newer = newer, older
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
