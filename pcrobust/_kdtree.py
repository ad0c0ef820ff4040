"""CPU kernels for neighbours and farthest points, on a k-d tree whose shape does not depend on point order.

A tree is `(rows, spans, boxes)`. `rows` holds x, y, z and the original index, in tree order. Node i has children 2i and
2i+1, covers `rows[spans[i, 0]:spans[i, 1]]`, and is bounded by `boxes[i]` (three lows, three highs).
"""

import numpy as np
from numpy import ndarray

from pcrobust._jit import kernel

Tree = tuple[ndarray, ndarray, ndarray]

LANES = 32  # points in a leaf, and queries that walk the tree together in vector registers
_FAR = np.iinfo(np.int64).max


@kernel
def _precedes(rows: ndarray, i: int, j: int) -> bool:
    for column in range(3):
        if rows[i, column] != rows[j, column]:
            return rows[i, column] < rows[j, column]
    return rows[i, 3] < rows[j, 3]


@kernel
def _swap(rows: ndarray, i: int, j: int) -> None:
    for column in range(4):
        rows[i, column], rows[j, column] = rows[j, column], rows[i, column]


@kernel
def _split(rows: ndarray, start: int, middle: int, stop: int, axis: int) -> None:
    """Quickselect: move the rows that are lowest along `axis` in front of `middle`."""
    state = 1
    while stop - start > 1:
        last, front = stop - 1, start
        state = state * 48271 % 2147483647  # scattered pivots, since scans come sorted
        _swap(rows, start + state % (stop - start), last)
        pivot = rows[last, axis]
        for i in range(start, last):
            value = rows[np.uint64(i), axis]
            lower = _precedes(rows, i, last) if value == pivot else value < pivot
            _swap(rows, np.uint64(i), np.uint64(front))
            front += lower
        _swap(rows, front, last)
        if front == middle:
            return
        start, stop = (front + 1, stop) if front < middle else (start, front)


@kernel
def build(points: ndarray, leaf: int) -> Tree:
    count, nodes = len(points), 2
    while nodes * leaf < 2 * count:
        nodes *= 2
    rows, spans, boxes = np.empty((count, 4)), np.zeros((nodes, 2), np.int64), np.empty((nodes, 6))
    for i in range(count):
        rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3] = points[i, 0], points[i, 1], points[i, 2], i
    spans[1, 1] = count
    for node in range(1, nodes):
        start, stop = spans[node, 0], spans[node, 1]
        x0 = y0 = z0 = np.inf
        x1 = y1 = z1 = -np.inf
        for i in range(start, stop):
            x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
            x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
        for side, bound in enumerate((x0, y0, z0, x1, y1, z1)):
            boxes[node, side] = bound
        if stop - start > leaf:
            middle = start + (stop - start + 2 * leaf - 1) // (2 * leaf) * leaf
            axis = 0 if x1 - x0 >= max(y1 - y0, z1 - z0) else 1 if y1 - y0 >= z1 - z0 else 2
            _split(rows, start, middle, stop, axis)
            spans[2 * node, 0], spans[2 * node, 1] = start, middle
            spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
        elif leaf == LANES:  # a row's position breaks ties between neighbours, so it must not follow the input order
            for i in range(start + 1, stop):
                while i > start and _precedes(rows, i, i - 1):
                    _swap(rows, i, i - 1)
                    i -= 1
    return rows, spans, boxes


@kernel
def _gap(boxes: ndarray, node: int, x: float, y: float, z: float) -> float:
    """Squared distance from a point to a node's box."""
    dx = max(max(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    dy = max(max(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    dz = max(max(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return dx * dx + dy * dy + dz * dz


@kernel
def _key(squared: float, row: int, mask: int) -> int:
    """One integer that sorts by distance and then by row: the row replaces the float's lowest bits."""
    return (np.float64(squared).view(np.int64) & ~mask) | row  # type: ignore[return-value]


@kernel
def _walk(tree: Tree, packet: ndarray, best: ndarray, mask: int) -> None:
    """Fill `best` (k, lanes) with the sorted keys of the nearest rows to each query of `packet` (3, lanes)."""
    rows, spans, boxes = tree
    k, lanes = best.shape
    x, y, z, worst = packet[0], packet[1], packet[2], best[k - 1]
    centre = x.mean(), y.mean(), z.mean()
    keys, stack, depth = np.empty(lanes, np.int64), np.ones(64, np.int64), 1
    best[:] = _FAR
    while depth:
        depth -= 1
        node = stack[depth]
        start, stop = spans[node, 0], spans[node, 1]
        wanted = 0
        for lane in range(lanes):
            wanted += _key(_gap(boxes, node, x[lane], y[lane], z[lane]), start, mask) < worst[lane]
        if not wanted:
            continue
        if stop - start > LANES:
            nearer = 2 * node + (_gap(boxes, 2 * node + 1, *centre) < _gap(boxes, 2 * node, *centre))
            stack[depth], stack[depth + 1] = nearer ^ 1, nearer
            depth += 2
            continue
        for row in range(start, stop):
            px, py, pz, wanted = rows[row, 0], rows[row, 1], rows[row, 2], 0
            for lane in range(lanes):
                keys[lane] = _key((x[lane] - px) ** 2 + (y[lane] - py) ** 2 + (z[lane] - pz) ** 2, row, mask)
                wanted += keys[lane] < worst[lane]
            if wanted:  # insertion without branches, in every lane at once
                for rank in range(k):
                    for lane in range(lanes):
                        held, offered = best[rank, lane], keys[lane]
                        best[rank, lane], keys[lane] = min(held, offered), max(held, offered)


@kernel
def search(tree: Tree, queries: ndarray, skip_self: bool, distances: ndarray, indices: ndarray) -> None:
    """Write the neighbours of `queries`, which are rows of a tree, at their original indices."""
    rows, k, mask = tree[0], indices.shape[1], 1
    while mask < len(rows):
        mask = 2 * mask + 1
    packet, best = np.empty((3, LANES)), np.empty((k + skip_self, LANES), np.int64)
    for first in range(0, len(queries), LANES):
        used = min(LANES, len(queries) - first)
        for lane in range(LANES):
            for axis in range(3):
                packet[axis, lane] = queries[first + min(lane, used - 1), axis]
        _walk(tree, packet, best, mask)
        for lane in range(used):
            x, y, z, query = packet[0, lane], packet[1, lane], packet[2, lane], np.uint64(queries[first + lane, 3])
            skipped, squared = 0, 0.0
            for rank in range(k):
                if skip_self and not skipped and rows[best[rank, lane] & mask, 3] == query:
                    skipped = 1
                row = np.uint64(best[rank + skipped, lane] & mask)
                squared = max(squared, (x - rows[row, 0]) ** 2 + (y - rows[row, 1]) ** 2 + (z - rows[row, 2]) ** 2)
                distances[query, rank], indices[query, rank] = np.sqrt(squared), rows[row, 3]


@kernel
def search_each(clouds: ndarray, queries: ndarray, skip_self: bool, distances: ndarray, indices: ndarray) -> None:
    """`build` and `search` for several small clouds, without taking the GIL between them."""
    for cloud in range(len(clouds)):
        tree = build(clouds[cloud], LANES)
        rows = tree[0] if skip_self else build(queries[cloud], LANES)[0]
        search(tree, rows, skip_self, distances[cloud], indices[cloud])


@kernel
def _shrink(x: ndarray, y: ndarray, z: ndarray, gaps: ndarray, px: float, py: float, pz: float) -> int:
    """Lower each point's squared distance to the sample, kept as integer bits, and return the largest."""
    largest = -1
    for i in range(len(gaps)):
        gaps[i] = min(gaps[i], _key((x[i] - px) ** 2 + (y[i] - py) ** 2 + (z[i] - pz) ** 2, 0, 0))
        largest = max(largest, gaps[i])
    return largest


@kernel
def farthest(points: ndarray, chosen: ndarray) -> None:
    """Farthest-point sampling. A new sample only visits the leaves that it can bring closer."""
    leaf = max(256, int(4 * np.sqrt(len(points)))) if len(chosen) > 96 else max(len(points), 2 * LANES)
    rows, spans, boxes = build(points, leaf)
    leaves = np.array([node for node in range(len(spans)) if 0 < spans[node, 1] - spans[node, 0] <= leaf])
    x, y, z = rows[:, 0].copy(), rows[:, 1].copy(), rows[:, 2].copy()
    gaps, largest = np.full(len(rows), _FAR), np.full(len(spans), _FAR)
    px, py, pz = x.mean(), y.mean(), z.mean()
    for step in range(len(chosen)):
        top, winner = -1, -1
        for node in leaves:
            if _key(_gap(boxes, node, px, py, pz), 0, 0) <= largest[node]:
                span = slice(spans[node, 0], spans[node, 1])
                largest[node] = _shrink(x[span], y[span], z[span], gaps[span], px, py, pz)
            top = max(top, largest[node])
        for node in leaves:
            if largest[node] == top:
                for row in range(spans[node, 0], spans[node, 1]):
                    if gaps[np.uint64(row)] == top and (winner < 0 or _precedes(rows, row, winner)):
                        winner = row
        if step == 0:  # the centroid picks the start, but is not a sample
            gaps[:], largest[:] = _FAR, _FAR
        chosen[step], gaps[winner] = rows[winner, 3], -1
        px, py, pz = x[winner], y[winner], z[winner]
