"""CPU kernels behind the corruptions: hashing, and cutting holes."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel


@kernel
def _mix(value: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def _hash_point(flat: ndarray, point: int) -> np.uint64:
    key = np.uint64(1)
    for axis in range(3):
        key = _mix(key + np.float64(flat[3 * point + axis]).view(np.uint64))
    return key


@kernel
def cloud_keys(xyz: ndarray, salts: ndarray) -> ndarray:
    """A key for each cloud (B,), which does not depend on the order of its points."""
    keys = np.empty(len(xyz), np.uint64)
    for cloud in range(len(xyz)):
        flat, total = xyz[cloud].ravel(), _mix(salts[cloud] + np.uint64(1))
        for point in range(xyz.shape[1]):
            total += _hash_point(flat, point)
        keys[cloud] = _mix(total)
    return keys


@kernel
def point_keys(xyz: ndarray, clouds: ndarray) -> ndarray:
    """A key for each point (B,N), from its coordinates and its cloud's key."""
    keys = np.empty(xyz.shape[:2], np.uint64)
    for cloud in range(len(xyz)):
        flat, key = xyz[cloud].ravel(), clouds[cloud]
        for point in range(xyz.shape[1]):
            keys[cloud, point] = _hash_point(flat, point) ^ key
    return keys


@kernel
def _uniform(key: np.uint64, index: int) -> np.float32:
    """Number `index` of a key's stream, strictly between 0 and 1."""
    bits = np.int32(_mix(key + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(41))
    return (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-23)


@kernel
def uniforms(keys: ndarray, first: int, count: int, low: float, high: float) -> ndarray:
    """`count` numbers of each key's stream, from number `first` on: (keys, count)."""
    values, start, width = np.empty((len(keys), count), np.float32), np.float32(low), np.float32(high - low)
    if count > len(keys):  # the inner loop is the long one, since only that is vectorised
        for row in range(len(keys)):
            for column in range(count):
                values[row, column] = _uniform(keys[row], first + column) * width + start
    else:
        for column in range(count):
            for row in range(len(keys)):
                values[row, column] = _uniform(keys[row], first + column) * width + start
    return values


@kernel
def lots(keys: ndarray, first: int) -> ndarray:
    """Two numbers of each stream of `keys` (B,N), joined into one of twice the precision."""
    values = np.empty(keys.shape)
    for cloud in range(len(keys)):
        for point in range(keys.shape[1]):
            key = keys[cloud, point]
            values[cloud, point] = np.float64(_uniform(key, first)) + _uniform(key, first + 1) * 2.0**-23
    return values


@kernel
def _nth(values: ndarray, rank: int) -> float:
    """Quickselect without branches: the value at `rank` in ascending order."""
    held, state = values.copy(), 1
    while True:
        state = state * 48271 % 2147483647  # scattered pivots, since scans come sorted
        pivot, below, up_to, left = held[state % len(held)], 0, 0, np.uint64(0)
        for i in range(len(held)):
            below, up_to = below + (held[i] < pivot), up_to + (held[i] <= pivot)
        if below <= rank < up_to:
            return pivot
        side, rank = (-1.0, rank) if rank < below else (1.0, rank - up_to)
        for i in range(len(held)):
            value = held[left] = held[i]
            left += np.uint64(side * value > side * pivot)
        held = held[:left]


@kernel
def lowest(values: ndarray, count: int) -> ndarray:
    """The mask of exactly `count` lowest `values`."""
    limit = _nth(values, count - 1) if count else -np.inf
    mask = values <= limit
    extra, i = np.count_nonzero(mask) - count, 0
    while extra:  # ties, which only exact duplicates have
        if values[i] == limit:
            mask[i], extra = False, extra - 1
        i += 1
    return mask


@kernel
def lowest_of_each(rows: ndarray, count: int) -> ndarray:
    masks = np.empty(rows.shape, np.bool_)
    for row in range(len(rows)):
        masks[row] = lowest(rows[row], count)
    return masks


@kernel
def carve(xyz: ndarray, first: ndarray, second: ndarray, sizes: ndarray, share: float) -> ndarray:
    """For each size in turn, remove `share` of that many points around a random one. `first` and `second` are lots."""
    keep, squared = np.ones(xyz.shape[:2], np.bool_), np.empty(xyz.shape[1])
    for cloud in range(len(xyz)):
        flat, kept, seeds, ties, left = xyz[cloud].ravel(), keep[cloud], first[cloud], second[cloud], xyz.shape[1]
        for size in sizes[cloud]:
            size = min(size, left - 1)
            if size == 0:
                continue
            centre, best = 0, np.inf
            for i in range(len(kept)):
                if seeds[i] < best and kept[i]:
                    centre, best = i, seeds[i]
            x, y, z = xyz[cloud, centre].astype(np.float64)
            for i in range(len(kept)):  # the small factor settles ties by lot, not by index
                gap = (flat[3 * i] - x) ** 2 + (flat[3 * i + 1] - y) ** 2 + (flat[3 * i + 2] - z) ** 2
                squared[i] = gap * (1 + 1e-9 * ties[i]) if kept[i] else np.inf
            hole, removed = lowest(squared, size), round(size * share)
            if removed < size:
                hole = lowest(np.where(hole, ties, np.inf), removed)
            kept &= ~hole
            left -= removed
    return keep
