"""Turning, denoising and refilling."""

import pytest
import torch
from hypothesis import given

import pcrobust
from pcrobust.geometry.transforms import rotation
from pcrobust.testing import clouds

TURN = rotation(torch.tensor([0.3, -0.4, 0.2]))


def gap(points, surface):
    return pcrobust.knn(surface, 1, queries=points).distances[..., 0]


@pytest.mark.parametrize("repair", [pcrobust.align_pose, pcrobust.denoise, lambda p: pcrobust.refill(p, size=320)])
@given(points=clouds(channels=4))
def test_repairs_ignore_order_and_batch_mates(repair, points):
    count, order, repaired = points.shape[1], torch.randperm(points.shape[1]), repair(points)
    shuffled = repair(points[:, order])
    torch.testing.assert_close(shuffled[:, :count], repaired[:, order])
    torch.testing.assert_close(shuffled[:, count:], repaired[:, count:])
    torch.testing.assert_close(repair(points[0]), repaired[0])
    assert torch.equal(repaired[:, :count, 3], points[..., 3]) and torch.isin(repaired[..., 3], points[..., 3]).all()


def test_pose_is_undone_and_normals_turn_but_colours_do_not(shapes):
    shelf = shapes[0][4]
    normals, colours = torch.tensor([0, -1.0, 0]).expand(1024, 3), torch.tensor([1.0, 0, 0]).expand(1024, 3)
    aligned = pcrobust.align_pose(torch.cat([shelf @ TURN, colours, normals @ TURN], 1))
    torch.testing.assert_close(aligned, torch.cat([shelf, colours, normals], 1), atol=0.03, rtol=0)
    assert torch.equal(pcrobust.align_pose(shelf), shelf)


def test_denoising_moves_points_towards_the_surface():
    sheet = torch.rand(1024, 3) * torch.tensor([2, 2, 0])
    noisy = sheet + 0.02 * torch.randn(1024, 3)
    assert pcrobust.denoise(noisy)[:, 2].std() < 0.5 * noisy[:, 2].std() and torch.equal(pcrobust.denoise(sheet), sheet)


def test_refilled_points_lie_on_the_object():
    dense = pcrobust.make_shapes(8, size=20_000, seed=0)[0]
    filled = pcrobust.refill(dense[:, :300])
    assert filled.shape == (8, 1024, 3) and gap(filled, dense).mean() < 0.025


def test_a_hole_is_filled(shapes):
    bed = shapes[0][3]
    hole = (bed - bed[bed[:, 0].argmax()]).norm(dim=1) < 0.5
    filled = pcrobust.refill(bed[~hole])
    assert gap(bed[hole], filled).mean() < 0.4 * gap(bed[hole], bed[~hole]).mean()
