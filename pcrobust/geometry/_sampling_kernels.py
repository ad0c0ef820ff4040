"""CPU kernels for farthest-point sampling."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel
from pcrobust.geometry._kdtree import FAR, bound, box_gap, build, precedes, sort_key, widest

_SAMPLES_A_BUCKET = 8
_BLOCK = 512  # points that descend the tree together


@kernel
def _assign(points: ndarray, levels: int) -> ndarray:
    """Each point's bucket, of 2^`levels`. The cuts are those of a small sample's tree, which is quick to build."""
    count = 2**levels
    sample = np.empty((count * _SAMPLES_A_BUCKET, 3))
    for i in range(len(sample)):
        for axis in range(3):
            sample[i, axis] = points[i * len(points) // len(sample), axis]
    boxes, axes, cuts = build(sample, _SAMPLES_A_BUCKET)[2], np.zeros(count, np.uint32), np.zeros(count)
    for node in range(1, count):
        axes[node] = widest(boxes[node])
        cuts[node] = boxes[2 * node + 1, axes[node]]
    nodes = np.ones(len(points), np.uint32)
    for start in range(0, len(points), _BLOCK):
        block, at = points[start : start + _BLOCK], nodes[start : start + _BLOCK]
        for _ in range(levels):
            for i in range(len(at)):
                at[i] = 2 * at[i] + (block[i, axes[at[i]]] >= cuts[at[i]])
        for i in range(len(at)):
            at[i] -= count
    return nodes


@kernel
def _buckets(points: ndarray, levels: int) -> tuple[ndarray, ndarray, ndarray]:
    """The columns (4,N) of x, y, z and index, sorted by bucket, and each bucket's start and box."""
    buckets, starts = _assign(points, levels), np.zeros(2**levels + 1, np.int64)
    for bucket in buckets:
        starts[bucket + 1] += 1
    for bucket in range(2**levels):
        starts[bucket + 1] += starts[bucket]
    columns, ends, boxes = np.empty((4, len(points))), starts.copy(), np.empty((2**levels, 6))
    for i, bucket in enumerate(buckets):
        at = np.uint64(ends[bucket])
        columns[0, at], columns[1, at], columns[2, at], columns[3, at] = points[i, 0], points[i, 1], points[i, 2], i
        ends[bucket] += 1
    for bucket in range(len(boxes)):
        bound(columns.T[starts[bucket] : starts[bucket + 1]], boxes[bucket])
    return columns, starts, boxes


@kernel
def _mean(values: ndarray, bounds: ndarray) -> float:
    """Summed as integers, so that not even its rounding follows the order. `bounds` are the buckets' lows and highs."""
    low, high, total = bounds[:, 0].min(), bounds[:, 1].max(), 0
    step = (high - low) * 2.0**-37 if high > low else 1.0
    for i in range(len(values)):
        total += int((values[i] - low) / step + 0.5)
    return low + step * (total / len(values))


@kernel
def _shrink(x: ndarray, y: ndarray, z: ndarray, gaps: ndarray, px: float, py: float, pz: float) -> int:
    """Lower each point's squared distance to the sample, kept as integer bits, and return the largest."""
    largest = -1
    for i in range(len(gaps)):
        gaps[i] = min(gaps[i], sort_key((x[i] - px) ** 2 + (y[i] - py) ** 2 + (z[i] - pz) ** 2, 0, 0))
        largest = max(largest, gaps[i])
    return largest


@kernel
def farthest(points: ndarray, chosen: ndarray) -> None:
    """A new sample only visits the buckets that it can bring closer."""
    worthwhile = min(len(points) / 256, np.sqrt(len(points)) / 1.5, 4 * len(chosen))
    columns, starts, boxes = _buckets(points, int(np.log2(max(worthwhile, 1))))
    x, y, z = columns[0], columns[1], columns[2]
    gaps, largest = np.full(len(points), FAR), np.full(len(boxes), FAR)
    px, py, pz = _mean(x, boxes[:, 0::3]), _mean(y, boxes[:, 1::3]), _mean(z, boxes[:, 2::3])
    for step in range(len(chosen)):
        top, winner = -1, -1
        for bucket in range(len(boxes)):
            if sort_key(box_gap(boxes, bucket, px, py, pz), 0, 0) <= largest[bucket]:
                span = slice(starts[bucket], starts[bucket + 1])
                largest[bucket] = _shrink(x[span], y[span], z[span], gaps[span], px, py, pz)
            top = max(top, largest[bucket])
        for bucket in range(len(boxes)):
            if largest[bucket] == top:
                for row in range(starts[bucket], starts[bucket + 1]):
                    if gaps[np.uint64(row)] == top and (winner < 0 or precedes(columns.T, row, winner)):
                        winner = row
        if step == 0:  # the centroid picks the start, but is not a sample
            gaps[:], largest[:] = FAR, FAR
        chosen[step], gaps[winner] = columns[3, winner], -1
        px, py, pz = x[winner], y[winner], z[winner]
