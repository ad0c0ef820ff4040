"""The `scans` suite, and `damage`."""

import pytest
import torch
from hypothesis import given

import pcrobust
from pcrobust.testing import clouds


@pytest.mark.parametrize("kind", pcrobust.SUITES["scans"])
@pytest.mark.parametrize("severity", [1, 5])
def test_neither_count_nor_origin_is_a_cue(shapes, kind, severity):
    scans = pcrobust.corrupt(shapes[0][:3], kind, severity, seed=0)
    assert [len(scan.unique(dim=0)) for scan in scans] == [1024] * 3
    torch.testing.assert_close(scans.mean(1), torch.zeros(3, 3), atol=1e-4, rtol=0)
    torch.testing.assert_close(scans.norm(dim=2).amax(1), torch.ones(3))
    assert pcrobust.knn(scans, 1, queries=shapes[0][:3]).distances.mean() > 0.005


@given(points=clouds(channels=4))
def test_damage_keeps_the_size_and_the_width(points):
    def width(values):
        return (values[..., :3] - values[..., :3].mean(1, keepdim=True)).norm(dim=2).amax(1)

    damaged = pcrobust.damage(points)
    assert damaged.shape == points.shape and torch.isin(damaged[..., 3], points[..., 3]).all()
    torch.testing.assert_close(width(damaged), width(points), atol=1e-3, rtol=1e-3)


def test_damage_follows_torchs_seed_and_hurts(trained, shapes):
    damaged = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        damaged.append(pcrobust.damage(shapes[0]))
    assert torch.equal(damaged[0], damaged[1]) and not torch.equal(damaged[0], damaged[2])
    right = [(trained(points).argmax(1) == shapes[1]).float().mean() for points in (shapes[0], damaged[0])]
    assert right[1] < right[0] - 0.1
