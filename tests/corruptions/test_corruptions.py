import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

import pcrobust
from pcrobust import CORRUPTIONS, corrupt
from pcrobust._core.clouds import take
from pcrobust.corruptions._hash_kernels import lowest
from pcrobust.corruptions.point_hashes import Draws
from pcrobust.geometry.ordering import canonical_order
from pcrobust.testing import clouds

COUNTS = {
    "dropout_global": [768, 640, 512, 384, 256],
    "dropout_local": [924, 824, 724, 624, 524],
    "add_global": [1034, 1044, 1054, 1064, 1074],
    "add_local": [1124, 1224, 1324, 1424, 1524],
    "background": [1046, 1049, 1053, 1058, 1075],
    "upsampling": [1228, 1280, 1365, 1536, 2048],
    "cutout": [964, 934, 874, 814, 724],
    "density": [949, 874, 799, 724, 649],
    "lidar": [768] * 5,
}
BOXED = "uniform impulse background upsampling rotation shear distortion distortion_rbf distortion_rbf_inv occlusion"


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_counts_and_frames_are_the_benchmarks(name, shapes):
    points = shapes[0][:2].clone()
    for severity, count in enumerate(COUNTS.get(name, [1024] * 5), 1):
        result = corrupt(points, name, severity, seed=0)
        assert result.shape == (2, count, 3) and result.isfinite().all() and torch.equal(points, shapes[0][:2])
        assert not torch.equal(result, corrupt(points, name, severity, seed=1))
        sides = (result.amax(1) - result.amin(1)).amax(1)
        assert name not in BOXED.split() or torch.allclose(sides, torch.tensor(2.0))


@pytest.mark.parametrize("name", CORRUPTIONS)
@settings(max_examples=8)
@given(points=clouds(channels=4, max_points=100), severity=st.integers(1, 5))
def test_a_seeded_corruption_ignores_order_and_batch_mates(name, points, severity):
    def as_set(batch):
        return take(batch, canonical_order(batch.round(decimals=6)))

    result = corrupt(points, name, severity, seed=0)
    assert result.numel() and result.isfinite().all() and torch.isin(result[..., 3], points[..., 3]).all()
    torch.testing.assert_close(corrupt(points[0], name, severity, seed=0), result[0])
    shuffled = corrupt(points[:, torch.randperm(points.shape[1])], name, severity, seed=0)
    torch.testing.assert_close(as_set(shuffled), as_set(result))


def test_sizes_of_the_changes(shapes):
    points = shapes[0]
    noise = corrupt(points, "jitter", 3, seed=0) - points
    assert noise.std() == pytest.approx(0.03, rel=0.02) and (noise.abs() > 0.06).float().mean() == pytest.approx(
        0.0455, rel=0.1
    )
    added = corrupt(points, "add_global", 5, seed=0)[:, 1024:].norm(dim=-1)
    assert added.max() <= 1 and (added**3).mean() == pytest.approx(0.5, abs=0.03)
    assert corrupt(points, "add_local", 5, seed=0).norm(dim=-1).max() <= 1 + 1e-6
    torch.testing.assert_close(corrupt(points, "scale", 5, seed=0).norm(dim=-1).amax(1), torch.ones(48))
    turns = torch.linalg.lstsq(points, corrupt(points, "rotate", 2, seed=0)).solution
    torch.testing.assert_close(turns @ turns.mT, torch.eye(3).expand(48, 3, 3), atol=1e-4, rtol=0)
    assert 10 < turns[:, 2, 0].asin().rad2deg().abs().max() <= 12.01


@given(clouds(min_points=20, max_batch=1), st.integers(1, 19))
def test_a_hole_is_the_nearest_points_of_one_of_them(points, size):
    removed = ~Draws(points, 0).holes(torch.tensor([[size]]))[0]
    balls = (points[0, removed, None] - points[0]).norm(dim=-1).argsort(1)[:, :size]
    assert removed.sum() == size and removed[balls].all(1).any()


@given(st.lists(st.sampled_from([0.0, 1.0, np.inf]) | st.floats(0, 1), min_size=1, max_size=60), st.data())
def test_selecting_the_lowest_is_sorting(values, data):
    count = data.draw(st.integers(0, len(values)))
    assert sorted(np.array(values)[lowest(np.array(values), count)]) == sorted(values)[:count]


def test_normals_stay_normal():
    plane = torch.rand(200, 3) * torch.tensor([1, 1, 0]) @ torch.linalg.qr(torch.randn(3, 3)).Q
    normal = torch.linalg.svd(plane).Vh[2]
    cloud = torch.cat([plane, torch.cat([normal.expand(100, 3), -normal.expand(100, 3)])], 1)
    for name in ("rotate", "scale", "shear"):
        result = corrupt(cloud, name, 5, seed=0)
        assert ((result[:, :3] - result[0, :3]) @ result[0, 3:]).abs().max() < 1e-4


@pytest.mark.parametrize("with_mesh", [True, False])
def test_a_scan_sees_one_side(with_mesh):
    mesh = trimesh.creation.icosphere(3)
    cloud = trimesh.sample.sample_surface(mesh, 1024, seed=0)[0].view(np.ndarray)
    scan = corrupt(cloud, "lidar", 5, seed=0, mesh=mesh if with_mesh else None)
    assert np.abs(np.linalg.norm(scan, axis=1) - 1).max() < 0.05
    side = scan.mean(0) / np.linalg.norm(scan.mean(0))
    assert side[2] > 0.6 and (scan @ side).min() > -0.15
    occluded = corrupt(cloud, "occlusion", 5, seed=0, mesh=mesh if with_mesh else None)
    assert len(np.unique(occluded, axis=0)) == 1024 if with_mesh else len(np.unique(occluded, axis=0)) < 512


@pytest.mark.parametrize(("name", "severity"), [("jitter", 0), ("jitter", 6), ("jitter", 2.5), ("fog", 1)])
def test_bad_choices(name, severity):
    with pytest.raises((ValueError, TypeError), match="severity|'jitter'"):
        corrupt(torch.rand(9, 3), name, severity)


def test_augmentations(shapes):
    points = shapes[0][:8]
    warped = pcrobust.pointwolf(points)
    assert warped.mean(1).abs().max() < 1e-5 and 0.01 < (warped - points).norm(dim=-1).mean() < 0.5
    tagged = torch.cat([points, torch.arange(8.0).view(8, 1, 1).expand(8, 1024, 1) + 2], -1)
    mixed, partners, shares = pcrobust.rsmix(tagged)
    foreign = (mixed[..., 3] != tagged[..., 3]).float().mean(1)
    assert torch.equal(foreign, shares * (partners != torch.arange(8))) and 0 < shares.min() <= shares.max() <= 0.5
    assert pcrobust.wolfmix(points).points.shape == points.shape
