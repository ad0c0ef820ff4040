"""Clouds with known strays, for fitting the stray scorer: objects as they may really come, and then added points."""

import numpy as np

import pcrobust


def directions(count, rng):
    vectors = rng.normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def in_ball(count, rng):
    return directions(count, rng) * rng.random((count, 1)) ** (1 / 3)


def log_uniform(low, high, rng):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def drawn(xyz, weights, count, rng):
    return xyz[np.argsort(rng.exponential(size=len(xyz)) / weights)[:count]]


def resampled(xyz, rng):
    """Fewer points: at random, evenly, by range, in patches, along scan lines or on a grid."""
    count = int(len(xyz) * rng.uniform(0.18, 0.9))
    kind = rng.choice(6, p=[0.33, 0.2, 0.22, 0.1, 0.09, 0.06])
    if kind == 0:
        return xyz[:count]
    if kind == 1:
        return xyz[pcrobust.farthest_point_sample(xyz, count)]
    if kind == 2:
        ranges = np.linalg.norm(xyz - rng.uniform(1.1, 2.5) * directions(1, rng), axis=1)
        return drawn(xyz, ranges ** -rng.uniform(1.5, 3), min(count, len(xyz) * 2 // 3), rng)
    if kind == 3:
        waves = np.sin(xyz @ rng.normal(0, 2.5, (3, 3)) + rng.uniform(0, 6, 3)).sum(1)
        return drawn(xyz, np.exp(waves), min(count, len(xyz) // 2), rng)
    step = rng.uniform(0.8, 3.5) / len(xyz) ** 0.5
    if kind == 4:
        axis = np.eye(3)[1] + rng.normal(0, 0.2, 3)
        axis /= np.linalg.norm(axis)
        return xyz - ((xyz @ axis + step) % (2 * step) - step)[:, None] * axis
    return np.round(xyz / step * 1.5) * step / 1.5


def uneven(xyz, rng):
    """Regions of very different density with sharp borders, as overlapping scans or a mesh's vertices give."""
    centres = xyz[rng.integers(len(xyz), size=rng.integers(2, 14))]
    if rng.random() < 0.4:
        centres = centres * np.eye(3)[rng.integers(3)]  # strips
    regions = np.linalg.norm(xyz[:, None] - centres, axis=2).argmin(1)
    weights = np.exp(rng.normal(0, 1.3, len(centres)))[regions]
    if rng.random() < 0.5:
        return drawn(xyz, weights, max(150, int(len(xyz) * rng.uniform(0.25, 0.6))), rng)
    # Further points on small triangles of the surface.
    sources = rng.choice(len(xyz), int(len(xyz) * rng.uniform(0.1, 0.8)), p=weights**2 / (weights**2).sum())
    corners = np.c_[sources, rng.permuted(pcrobust.knn(xyz, 5).indices[sources], axis=1)[:, :2]]
    return np.concatenate([xyz, np.einsum("nc,nca->na", rng.dirichlet([1, 1, 1], len(sources)), xyz[corners])])


def turned_on_a_lathe(rng):
    """A regular grid of meridians and parallels, which crowd at the poles."""
    along, around = np.meshgrid(
        np.linspace(0, np.pi, rng.integers(15, 55)), np.linspace(0, 2 * np.pi, rng.integers(15, 65), endpoint=False)
    )
    radius = np.sin(along) ** rng.uniform(0.3, 1) * (1 + rng.uniform(0, 0.4) * np.sin(rng.uniform(1, 6) * along))
    return np.stack([radius * np.cos(around), np.cos(along), radius * np.sin(around)], -1).reshape(-1, 3).round(9)


def some_object(objects, parts, index, rng):
    kind = rng.choice(5, p=[0.77, 0.12, 0.07, 0.03, 0.01])
    xyz = objects[index % len(objects)].double().numpy()
    if kind == 1:  # its mirror images make an object denser than ModelNet40 is stored
        for axis in [0, 2][: rng.choice([1, 2], p=[0.8, 0.2])]:
            xyz = np.concatenate([xyz, xyz * (1 - 2 * np.eye(3)[axis]) + 1e-4])
    elif kind == 2:
        xyz = rng.permutation(parts[rng.integers(len(parts))].double().numpy())[: rng.choice([1024, 2048])]
    elif kind == 3:
        xyz = pcrobust.make_shapes(8, size=int(log_uniform(1000, 6000, rng)), seed=index)[0][rng.integers(8)].numpy()
    elif kind == 4:
        xyz = np.unique(turned_on_a_lathe(rng), axis=0)
    return rng.permutation(xyz.astype(float))


def varied(xyz, rng):
    """Nothing here makes a point a stray."""
    if rng.random() < 0.3:
        xyz = xyz * np.exp(rng.uniform(-0.6, 0.6, 3))
    if rng.random() < 0.12:  # separate parts
        axis = np.eye(3)[rng.integers(3)]
        lower = xyz @ axis < np.quantile(xyz @ axis, rng.uniform(0.04, 0.5))
        xyz = xyz - rng.uniform(0.1, 0.5) * axis * lower[:, None]
    xyz = xyz - xyz.mean(0)
    xyz = xyz / np.linalg.norm(xyz, axis=1).max()
    if rng.random() < 0.12:  # holes
        for _ in range(holes := rng.integers(1, 6)):
            order = np.argsort(np.linalg.norm(xyz - xyz[rng.integers(len(xyz))], axis=1))
            xyz = xyz[np.sort(order[int(len(xyz) * rng.uniform(0.1, 0.6) / holes) :])]
    if (draw := rng.random()) < 0.5:
        xyz = resampled(xyz, rng) if draw < 0.36 else uneven(xyz, rng)
    if rng.random() < 0.25:
        xyz = xyz + rng.normal(0, log_uniform(0.004, 0.06, rng) * min(1, 1024 / len(xyz)) ** 0.5, xyz.shape)
    return xyz


def scatter(xyz, rng):
    count = 1 + int(len(xyz) * log_uniform(0.004, 0.2, rng))
    points = in_ball(count, rng) if rng.random() < 0.7 else rng.uniform(-1, 1, (count, 3))
    return points * (rng.uniform(0.8, 1.1) if rng.random() < 0.85 else log_uniform(0.5, 5, rng))


def clumps(xyz, rng):
    """A scatter in which some points have gathered."""
    count = 4 + int(len(xyz) * rng.uniform(0.03, 0.13))
    points, centres = in_ball(count, rng), in_ball(rng.integers(1, 10), rng)
    members = rng.integers(len(centres), size=int(count * rng.uniform(0.15, 0.8)))
    sizes = np.exp(rng.uniform(np.log(0.01), np.log(0.12), (len(centres), 1)) + rng.normal(0, 0.4, centres.shape))
    points[: len(members)] = centres[members] + rng.normal(size=(len(members), 3)) * sizes[members]
    return points


def clutter(xyz, rng):
    members = rng.integers(groups := rng.integers(1, 8), size=1 + int(len(xyz) * rng.uniform(0.04, 0.5)))
    centres, sizes = xyz[rng.integers(len(xyz), size=groups)], rng.uniform(0.05, 0.15, (groups, 1))
    return centres[members] + rng.normal(size=(len(members), 3)) * sizes[members]


def blobs(xyz, rng):
    """Balls, shells, or smaller knots on a shell."""
    members = rng.integers(groups := rng.integers(1, 5), size=2 + int(len(xyz) * log_uniform(0.02, 0.13, rng)))
    shape = in_ball(len(members), rng) if rng.random() < 0.4 else directions(len(members), rng)
    if rng.random() < 0.4:
        shape = shape[rng.integers(len(shape), size=rng.integers(3, 16))]
        shape = shape[rng.integers(len(shape), size=len(members))] + rng.normal(0, 0.2, (len(members), 3))
    centres = in_ball(groups, rng) * rng.choice([0.4, 0.9, 1.1])
    return centres[members] + shape * log_uniform(0.04, 0.22, rng) * np.exp(rng.normal(0, 0.15, 3))


def stick(xyz, rng):
    count = 8 + int(len(xyz) * rng.uniform(0.04, 0.12))
    along = np.linspace(-1, 1, count) if rng.random() < 0.5 else rng.uniform(-1, 1, count)
    line = 0.7 * in_ball(1, rng) + along[:, None] * directions(1, rng) * rng.uniform(0.2, 0.55)
    return line + (in_ball if rng.random() < 0.5 else directions)(count, rng) * log_uniform(0.005, 0.04, rng)


def example(objects, parts, index):
    """Points, and which of them were added. `objects` are ModelNet40's, and `parts` BIMNet10's."""
    rng = np.random.default_rng(index)
    xyz = varied(some_object(objects, parts, index, rng), rng)
    count = rng.choice(3, p=[0.42, 0.52, 0.06])
    adders = rng.choice([scatter, clumps, clutter, blobs, stick], count, p=[0.24, 0.18, 0.22, 0.25, 0.11])
    points = np.concatenate([xyz, *(add(xyz, rng) for add in adders)])
    return points, np.arange(len(points)) >= len(xyz)
