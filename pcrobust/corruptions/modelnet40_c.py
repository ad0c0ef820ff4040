"""The corruptions of ModelNet40-C (Sun et al. 2022) that need no viewpoint, for (B,N,C) clouds in the unit sphere."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pcrobust._core.clouds import take
from pcrobust.corruptions.point_hashes import Draws, kept, scaled_count
from pcrobust.geometry import transforms
from pcrobust.geometry.transforms import append, product, to_unit_box, transform, with_xyz

_POINTS_AT_ONCE = 8192
_LATTICE = 5  # control points along each axis of [-1, 1]³


def _moved(points: Tensor, shifts: Tensor) -> Tensor:
    return to_unit_box(with_xyz(points, points[..., :3] + shifts))


def uniform(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return _moved(points, draws.uniform(-0.01 * severity, 0.01 * severity, 3, each=True))


def gaussian(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return with_xyz(points, (points[..., :3] + draws.normal(3, each=True) * 0.005 * (severity + 1)).clamp(-1, 1))


def impulse(points: Tensor, severity: int, draws: Draws) -> Tensor:
    hit = draws.subset(max(1, points.shape[1] // (35 - 5 * severity)))
    return _moved(points, 0.1 * draws.signs(3, each=True) * hit[..., None])


def background(points: Tensor, severity: int, draws: Draws) -> Tensor:
    count = max(1, points.shape[1] // (45, 40, 35, 30, 20)[severity - 1])
    return to_unit_box(append(points, draws.uniform(-1, 1, count, 3)))


def upsampling(points: Tensor, severity: int, draws: Draws) -> Tensor:
    copies = take(points[..., :3], draws.choose(max(1, points.shape[1] // (6 - severity))))
    return to_unit_box(append(points, copies + draws.uniform(-0.05, 0.05, *copies.shape[1:])))


def cutout(points: Tensor, severity: int, draws: Draws) -> Tensor:
    holes = (2, 3, 5, 7, 10)[severity - 1]
    return kept(points, draws.holes(torch.full((len(points), holes), scaled_count(30, points), device=points.device)))


def density(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return kept(
        points,
        draws.holes(torch.full((len(points), severity), scaled_count(100, points), device=points.device), share=0.75),
    )


def density_inc(points: Tensor, severity: int, draws: Draws) -> Tensor:
    """The original starts from twice the points that it returns. A smaller cloud thins its other parts instead."""
    count = points.shape[1]
    size = min(count, max(count // 2, 1024))
    others = draws.holes(torch.full((len(points), severity), round(100 * size / 1024), device=points.device))
    dense = kept(points, ~others) if not others.all() else points[:, :0]
    pool = max(1, (count - dense.shape[1]) * count // (2 * size))
    candidates = (draws.lots() + others).topk(pool).indices
    sparse = candidates.gather(1, draws.integers(pool, size - dense.shape[1]))
    return torch.cat([dense, take(points, sparse)], 1)


def rotation(points: Tensor, severity: int, draws: Draws) -> Tensor:
    size = (2.5, 5, 7.5, 10, 15)[severity - 1]
    angles = (draws.uniform(size - 2.5, size + 2.5, 3) * draws.signs(3)).double().deg2rad()
    return to_unit_box(transform(points, transforms.rotation(-angles).mT))  # Rx·Ry·Rz


def shear(points: Tensor, severity: int, draws: Draws) -> Tensor:
    slopes = draws.uniform(0.05 * (severity - 1), 0.05 * (severity + 1), 3, 3) * draws.signs(3, 3)
    return to_unit_box(
        transform(
            points, torch.eye(3, device=points.device) + slopes * slopes.new_tensor([[0, 0, 1], [1, 0, 1], [1, 0, 0]])
        )
    )


def distortion(points: Tensor, severity: int, draws: Draws) -> Tensor:
    """Free-form deformation on a Bernstein lattice."""
    xyz, degree = points[..., :3], _LATTICE - 1
    place = (xyz.clamp(-1, 1) + 1) / 2
    basis = torch.stack([math.comb(degree, i) * place**i * (1 - place) ** (degree - i) for i in range(_LATTICE)], -1)
    x, y, z = basis.unbind(2)
    weights = (x[..., None, None] * y[..., None, :, None] * z[..., None, None, :]).flatten(2)
    shifts = product(weights, draws.uniform(-0.2 * severity, 0.2 * severity, _LATTICE**3, 3))
    return _moved(points, shifts * (xyz.abs() <= 1).all(-1, keepdim=True))


def _radial_distortion(points: Tensor, severity: int, draws: Draws, power: float) -> Tensor:
    controls = torch.cartesian_prod(*[torch.linspace(-1, 1, _LATTICE, dtype=torch.float64, device=points.device)] * 3)

    def basis(xyz: Tensor) -> Tensor:
        return torch.cat(
            [
                (torch.cdist(xyz, controls.expand(*xyz.shape[:-2], -1, -1)).square() + 0.25) ** power,
                torch.ones_like(xyz[..., :1]),
                xyz,
            ],
            -1,
        )

    at_controls = basis(controls)
    system = torch.cat([at_controls, torch.nn.functional.pad(at_controls[:, -4:].T, (0, 4))])
    a, g = draws.uniform(-math.pi, math.pi, 2, len(controls)).double().unbind(1)
    moves = 0.025 * severity * torch.stack([a.cos() * g.sin(), a.sin() * g.sin(), g.cos()], -1)
    weights = system.inverse()[:, :-4] @ moves
    step = max(1, _POINTS_AT_ONCE // points.shape[1])  # each has a row of 129 doubles
    shifts = [basis(part[..., :3].double()) @ own for part, own in zip(points.split(step), weights.split(step))]
    return _moved(points, torch.cat(shifts))


def distortion_rbf(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return _radial_distortion(points, severity, draws, 0.5)


def distortion_rbf_inv(points: Tensor, severity: int, draws: Draws) -> Tensor:
    return _radial_distortion(points, severity, draws, -0.5)


_DENSITY = (density_inc, density, cutout)
_NOISE = (uniform, gaussian, impulse, upsampling, background)
_TRANSFORMATION = (rotation, shear, distortion, distortion_rbf, distortion_rbf_inv)
CORRUPTIONS: dict[str, Callable[[Tensor, int, Draws], Tensor]] = {
    f.__name__: f for f in (*_DENSITY, *_NOISE, *_TRANSFORMATION)
}
