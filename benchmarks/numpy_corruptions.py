"""ModelNet-C's corruptions as one would write them in NumPy, one cloud at a time: the peer of `corrupt`."""

import numpy as np
from scipy.spatial.transform import Rotation


def _cluster_sizes(cloud, severity, generator):
    count = generator.integers(1, 8)
    return generator.multinomial(round(100 * severity * len(cloud) / 1024), [1 / count] * count)


def scale(cloud, severity, generator):
    limit = 1.5 + 0.1 * severity
    cloud = cloud * generator.uniform(1 / limit, limit, 3)
    cloud -= cloud.mean(0)
    return cloud / np.linalg.norm(cloud, axis=1).max()


def jitter(cloud, severity, generator):
    return cloud + generator.normal(0, 0.01 * severity, cloud.shape)


def rotate(cloud, severity, generator):
    return cloud @ Rotation.from_euler("xyz", generator.uniform(-6, 6, 3) * severity, degrees=True).as_matrix()


def dropout_global(cloud, severity, generator):
    return cloud[generator.permutation(len(cloud))[: int(len(cloud) * (0.875 - 0.125 * severity))]]


def dropout_local(cloud, severity, generator):
    for size in _cluster_sizes(cloud, severity, generator):
        cloud = cloud[np.argsort(((cloud - generator.choice(cloud)) ** 2).sum(1))[size:]]
    return cloud


def add_global(cloud, severity, generator):
    added = generator.normal(size=(round(10 * severity * len(cloud) / 1024), 3))
    added *= generator.random((len(added), 1)) ** (1 / 3) / np.linalg.norm(added, axis=1, keepdims=True)
    return np.concatenate([cloud, added])


def add_local(cloud, severity, generator):
    sizes = _cluster_sizes(cloud, severity, generator)
    added = np.concatenate(
        [generator.normal(generator.choice(cloud), generator.uniform(0.075, 0.125), (n, 3)) for n in sizes]
    )
    return np.concatenate([cloud, added / np.maximum((added**2).sum(1, keepdims=True), 1)])
