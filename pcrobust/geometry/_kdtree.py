"""CPU kernels for neighbours, on a k-d tree whose shape does not depend on point order.

A tree is `(rows, spans, boxes)`. `rows` holds x, y, z and the original index, in tree order. Node i has children 2i and
2i+1, covers `rows[spans[i, 0]:spans[i, 1]]`, and is bounded by `boxes[i]` (three lows, three highs).
"""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel

Tree = tuple[ndarray, ndarray, ndarray]

LANES = 32  # points in a leaf, and queries that walk the tree together in vector registers
FAR = np.iinfo(np.int64).max


@kernel
def precedes(rows: ndarray, i: int, j: int) -> bool:
    """Whether row `i` sorts before row `j`. It has no branches, so that a loop around it is vectorised."""
    before = rows[i, 3] < rows[j, 3]
    for column in range(2, -1, -1):
        before = (rows[i, column] < rows[j, column]) | ((rows[i, column] == rows[j, column]) & before)
    return before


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
            lower = precedes(rows, i, last) if value == pivot else value < pivot
            _swap(rows, np.uint64(i), np.uint64(front))
            front += lower
        _swap(rows, front, last)
        if front == middle:
            return
        start, stop = (front + 1, stop) if front < middle else (start, front)


@kernel
def _sort_leaf(rows: ndarray, columns: ndarray) -> None:
    """Put each of up to `LANES` rows at its rank. `columns` (4, LANES) is room to work in."""
    held = columns.T
    for lane in range(LANES):
        for column in range(4):
            value = rows[lane, column] if lane < len(rows) else np.inf
            held[lane, column] = np.inf if np.isnan(value) else value  # NaN has no rank, and would cost a row
    for i in range(len(rows)):
        rank = 0
        for lane in range(LANES):
            rank += precedes(held, lane, i)
        for column in range(4):
            rows[rank, column] = held[i, column]


@kernel
def bound(rows: ndarray, box: ndarray) -> None:
    x0 = y0 = z0 = np.inf
    x1 = y1 = z1 = -np.inf
    for i in range(len(rows)):
        x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
        x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
    for side, value in enumerate((x0, y0, z0, x1, y1, z1)):
        box[side] = value


@kernel
def widest(box: ndarray) -> int:
    """The axis along which a node is split."""
    x, y, z = box[3] - box[0], box[4] - box[1], box[5] - box[2]
    return 0 if x >= max(y, z) else 1 if y >= z else 2


@kernel
def build(points: ndarray, leaf: int) -> Tree:
    count, nodes = len(points), 2
    while nodes * leaf < 2 * count:
        nodes *= 2
    rows, spans, boxes = np.empty((count, 4)), np.zeros((nodes, 2), np.int64), np.empty((nodes, 6))
    for i in range(count):
        rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3] = points[i, 0], points[i, 1], points[i, 2], i
    spans[1, 1], columns = count, np.empty((4, LANES))
    for node in range(1, nodes):
        start, stop = spans[node, 0], spans[node, 1]
        bound(rows[start:stop], boxes[node])
        if stop - start > leaf:
            middle = start + (stop - start + 2 * leaf - 1) // (2 * leaf) * leaf
            _split(rows, start, middle, stop, widest(boxes[node]))
            spans[2 * node, 0], spans[2 * node, 1] = start, middle
            spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
        elif leaf == LANES and stop > start:  # a row's place breaks ties, so it must not follow the input order
            _sort_leaf(rows[start:stop], columns)
    return rows, spans, boxes


@kernel
def box_gap(boxes: ndarray, node: int, x: float, y: float, z: float) -> float:
    """Squared distance from a point to a node's box."""
    dx = max(max(boxes[node, 0] - x, x - boxes[node, 3]), 0.0)
    dy = max(max(boxes[node, 1] - y, y - boxes[node, 4]), 0.0)
    dz = max(max(boxes[node, 2] - z, z - boxes[node, 5]), 0.0)
    return dx * dx + dy * dy + dz * dz


@kernel
def sort_key(squared: float, row: int, mask: int) -> int:
    """One integer that sorts by distance and then by row: the row replaces the float's lowest bits."""
    return (np.float64(squared).view(np.int64) & ~mask) | row  # type: ignore[return-value]


@kernel
def _walk(tree: Tree, packet: ndarray, best: ndarray, mask: int) -> None:
    """Fill `best` (k, LANES) with the sorted keys of the nearest rows to each query of `packet` (3, LANES)."""
    rows, spans, boxes = tree
    k = len(best)
    x, y, z, worst = packet[0], packet[1], packet[2], best[k - 1]
    centre = x.mean(), y.mean(), z.mean()
    keys, stack, depth = np.empty(LANES, np.int64), np.ones(64, np.int64), 1
    best[:] = FAR
    while depth:
        depth -= 1
        node = stack[depth]
        start, stop = spans[node, 0], spans[node, 1]
        wanted = False
        for lane in range(LANES):
            wanted |= sort_key(box_gap(boxes, node, x[lane], y[lane], z[lane]), start, mask) < worst[lane]
        if not wanted:
            continue
        if stop - start > LANES:
            nearer = 2 * node + (box_gap(boxes, 2 * node + 1, *centre) < box_gap(boxes, 2 * node, *centre))
            stack[depth], stack[depth + 1] = nearer ^ 1, nearer
            depth += 2
            continue
        for row in range(start, stop):
            px, py, pz, wanted = rows[row, 0], rows[row, 1], rows[row, 2], False
            for lane in range(LANES):
                keys[lane] = sort_key((x[lane] - px) ** 2 + (y[lane] - py) ** 2 + (z[lane] - pz) ** 2, row, mask)
                wanted |= keys[lane] < worst[lane]
            if wanted:  # insertion without branches, in every lane at once
                for rank in range(k):
                    for lane in range(LANES):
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
