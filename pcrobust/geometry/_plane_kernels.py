"""CPU kernels for local planes."""

import numpy as np
from numpy import ndarray

from pcrobust._core.jit import kernel


@kernel
def _smallest_axis(xx: float, yy: float, zz: float, xy: float, xz: float, yz: float) -> tuple[float, ...]:
    """The two smaller eigenvalues of a covariance of trace 1, and the unit eigenvector of the smallest."""
    minors = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    low = 0.0
    for _ in range(8):  # from below, Newton's method rises straight to the smallest root
        low -= (((low - 1) * low + minors) * low - determinant) / max((3 * low - 2) * low + minors, 1e-12)
    low = min(max(low, 0.0), 1 / 3)
    middle = (1 - low - np.sqrt(max((1 - low) ** 2 - 4 * (minors - low * (1 - low)), 0.0))) / 2
    a, b, c = xx - low, yy - low, zz - low
    # Each row of the adjugate is a multiple of the eigenvector. The one with the largest diagonal is the most exact.
    aa, bb, cc, ab, ac, bc = (
        b * c - yz * yz,
        a * c - xz * xz,
        a * b - xy * xy,
        xz * yz - xy * c,
        xy * yz - xz * b,
        xy * xz - a * yz,
    )
    x, y, z = (aa, ab, ac) if aa >= max(bb, cc) else (ab, bb, bc) if bb >= cc else (ac, bc, cc)
    length = max(np.sqrt(x * x + y * y + z * z), 1e-30)
    return low, max(middle, low), x / length, y / length, z / length


@kernel
def fit_planes(xyz: ndarray, neighbors: ndarray, k: int) -> tuple[ndarray, ndarray, ndarray]:
    """Centre, normal and ascending standard deviations, each (N,3), of each point with its first `k` neighbours."""
    centres, normals, spreads = np.empty_like(xyz), np.empty_like(xyz), np.empty_like(xyz)
    for i in range(len(xyz)):
        x = y = z = xx = yy = zz = xy = xz = yz = 0.0
        for rank in range(k):
            j = np.uint64(neighbors[i, rank])
            dx, dy, dz = xyz[j, 0] - xyz[i, 0], xyz[j, 1] - xyz[i, 1], xyz[j, 2] - xyz[i, 2]
            x, y, z, xx, yy, zz = x + dx, y + dy, z + dz, xx + dx * dx, yy + dy * dy, zz + dz * dz
            xy, xz, yz = xy + dx * dy, xz + dx * dz, yz + dy * dz
        share = 1 / (k + 1)
        xx, yy, zz = xx - x * x * share, yy - y * y * share, zz - z * z * share
        xy, xz, yz = xy - x * y * share, xz - x * z * share, yz - y * z * share
        trace = max(xx + yy + zz, 1e-300)
        unit = 1 / trace
        low, middle, nx, ny, nz = _smallest_axis(xx * unit, yy * unit, zz * unit, xy * unit, xz * unit, yz * unit)
        centres[i, 0], centres[i, 1], centres[i, 2] = (
            xyz[i, 0] + x * share,
            xyz[i, 1] + y * share,
            xyz[i, 2] + z * share,
        )
        normals[i, 0], normals[i, 1], normals[i, 2] = nx, ny, nz
        for axis, part in enumerate((low, middle, 1 - low - middle)):
            spreads[i, axis] = np.sqrt(part * trace * share)
    return centres, normals, spreads
