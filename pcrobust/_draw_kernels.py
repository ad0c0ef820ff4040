"""CPU kernels behind the corruptions: hashing, and cutting holes."""

import numpy as np
from numpy import ndarray

from pcrobust._jit import kernel


@kernel
def _mix(value: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def hash_points(xyz: ndarray, salts: ndarray) -> tuple[ndarray, ndarray]:
    """A key for each cloud (B,1), and for each point (B,N). Neither depends on the order of the points."""
    clouds, points = np.zeros((len(xyz), 1), np.uint64), np.empty(xyz.shape[:2], np.uint64)
    for cloud in range(len(xyz)):
        flat, total = xyz[cloud].ravel(), _mix(salts[cloud] + np.uint64(1))
        for point in range(xyz.shape[1]):
            key = np.uint64(1)
            for axis in range(3):
                key = _mix(key + np.float64(flat[3 * point + axis]).view(np.uint64))
            points[cloud, point] = key
            total += key
        clouds[cloud] = _mix(total)
        points[cloud] ^= _mix(total)
    return clouds, points


@kernel
def uniforms(keys: ndarray, first: int, count: int) -> ndarray:
    """Numbers `first` to `first + count` of each key's stream, strictly between 0 and 1: (count, keys)."""
    values = np.empty((count, len(keys)), np.float32)
    for row in range(count):
        offset = np.uint64(first + row + 1) * np.uint64(0x9E3779B97F4A7C15)
        for column in range(len(keys)):
            bits = np.int32(_mix(keys[column] + offset) >> np.uint64(41))
            values[row, column] = (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-23)
    return values


@kernel
def _lowest(values: ndarray, among: ndarray, count: int) -> None:
    """Quickselect: reorder `among` so that its first `count` indices have the lowest `values`."""
    start, stop = 0, len(among)
    while start < count < stop:
        middle, last, front = (start + stop) // 2, stop - 1, start
        among[middle], among[last] = among[last], among[middle]
        pivot = values[among[last]]
        for i in range(start, last):
            index = among[i]
            among[i], among[front] = among[front], index
            front += (values[index] < pivot) | ((values[index] == pivot) & (i % 2 == 0))  # ties go to both sides
        among[front], among[last] = among[last], among[front]
        start, stop = (front + 1, stop) if front < count else (start, front)


@kernel
def carve(xyz: ndarray, lots: ndarray, sizes: ndarray, share: float) -> ndarray:
    """For each size in turn, remove `share` of that many points around a random one. `lots` (2,B,N) are the draws."""
    keep, squared = np.ones(xyz.shape[:2], np.bool_), np.empty(xyz.shape[1])
    for cloud in range(len(xyz)):
        points, first, second, alive = xyz[cloud], lots[0, cloud], lots[1, cloud], np.arange(xyz.shape[1])
        for size in sizes[cloud]:
            size = min(size, len(alive) - 1)
            if size == 0:
                continue
            centre = alive[0]
            for i in alive:
                centre = i if first[i] < first[centre] else centre
            x, y, z = points[centre, 0], points[centre, 1], points[centre, 2]
            for j in range(len(points)):  # the small factor settles ties by lot, not by index
                squared[j] = (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2
                squared[j] *= 1 + 1e-9 * second[j]
            removed = round(size * share)
            _lowest(squared, alive, size)
            _lowest(second, alive[:size], removed)
            keep[cloud][alive[:removed]] = False
            alive = alive[removed:]
    return keep
