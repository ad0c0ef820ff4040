"""CPU kernels for moving (B,N,3) clouds. On rows of three numbers, torch is ten times slower."""

import numpy as np
from numpy import ndarray

from pcrobust._jit import kernel


@kernel
def multiply(xyz: ndarray, matrices: ndarray) -> ndarray:
    moved = np.empty_like(xyz)
    for cloud in range(len(xyz)):
        old, new = xyz[cloud].ravel(), moved[cloud].ravel()
        (a, b, c), (d, e, f), (g, h, i) = matrices[cloud, 0], matrices[cloud, 1], matrices[cloud, 2]
        for point in range(xyz.shape[1]):
            x, y, z = old[3 * point], old[3 * point + 1], old[3 * point + 2]
            new[3 * point] = x * a + y * d + z * g
            new[3 * point + 1] = x * b + y * e + z * h
            new[3 * point + 2] = x * c + y * f + z * i
    return moved


@kernel
def fit_sphere(xyz: ndarray) -> ndarray:
    fitted = np.empty_like(xyz)
    for cloud in range(len(xyz)):
        points, x, y, z, squared = xyz[cloud], 0.0, 0.0, 0.0, 0.0
        for i in range(len(points)):
            x, y, z = x + points[i, 0], y + points[i, 1], z + points[i, 2]
        x, y, z = x / len(points), y / len(points), z / len(points)
        for i in range(len(points)):
            squared = max(squared, (points[i, 0] - x) ** 2 + (points[i, 1] - y) ** 2 + (points[i, 2] - z) ** 2)
        factor = squared**-0.5 if squared else 1.0
        for i in range(len(points)):
            for axis, centre in enumerate((x, y, z)):
                fitted[cloud, i, axis] = (points[i, axis] - centre) * factor
    return fitted
