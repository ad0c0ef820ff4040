"""`restore`, and adapting a `Restorer`."""

import copy

import pytest
import torch
from hypothesis import given, settings

import pcrobust
from pcrobust.repairs.restorer import WEIGHTS
from pcrobust.testing import clouds


def gap(points, surface):
    return pcrobust.knn(surface, 1, queries=points).distances[..., 0].mean()


@settings(max_examples=6)
@given(points=clouds(channels=4))
def test_it_ignores_order_and_batch_mates(points):
    restored = pcrobust.restore(points)
    assert restored.shape == (len(points), 1024, 4) and torch.isin(restored[..., 3], points[..., 3]).all()
    shuffled = pcrobust.restore(points[:, torch.randperm(points.shape[1])])
    torch.testing.assert_close(shuffled.sort(1).values.unique(), restored.sort(1).values.unique())
    torch.testing.assert_close(pcrobust.restore(points[0]), restored[0], atol=1e-3, rtol=1e-3)


def test_it_works_in_the_clouds_own_frame(shapes):
    scan, origin = pcrobust.corrupt(shapes[0][:2], "holes", 3, seed=0).double(), torch.tensor([4e5, 5e6, 30]).double()
    assert gap((pcrobust.restore(scan * 7 + origin) - origin) / 7, pcrobust.restore(scan)) < 0.005


def test_a_floor_goes_and_a_hole_is_filled(shapes):
    whole = shapes[0][:8]
    floor = (torch.rand(8, 300, 3) * 2 - 1) * torch.tensor([1, 0, 1]) + whole.amin(1, True) * torch.tensor([0, 1, 0])
    holed = torch.stack([cloud[(cloud - cloud[0]).norm(dim=1).argsort()[250:]] for cloud in whole])
    scan = torch.cat([holed, floor], 1)
    restored = pcrobust.restore(scan)
    assert gap(restored, whole) < 0.4 * gap(scan, whole) and gap(whole, restored) < 0.8 * gap(whole, scan)


def test_a_healthy_cloud_keeps_its_points_in_their_order(shapes):
    tagged = torch.cat([shapes[0][0], torch.arange(1024.0)[:, None]], 1)
    first = pcrobust.restore(tagged)[:900]
    assert first[:, 3].diff().min() > 0 and (first - tagged[first[:, 3].long()]).norm(dim=1).mean() < 0.01


def test_the_weights_fit_the_wheel():
    assert WEIGHTS.stat().st_size < 8e6


def test_fit_adapts_it_to_unlabelled_clouds_and_leaves_the_critic_alone(trained, shapes):
    restorer, before = pcrobust.Restorer(), copy.deepcopy(trained.state_dict())
    shipped = pcrobust.restore(shapes[0][0])
    history = pcrobust.fit(restorer, shapes[0][:4], critic=trained, epochs=1, batch_size=2, seed=0, progress=False)
    assert 0 < history[0]["loss"] < 10 and 0 < gap(restorer(shapes[0][0]), shipped) < 0.1
    assert torch.equal(pcrobust.restore(shapes[0][0]), shipped)
    torch.testing.assert_close(trained.state_dict(), before)
    assert all(weight.requires_grad for weight in trained.parameters())
    with pytest.raises(ValueError, match="critic only serves"):
        pcrobust.fit(trained, shapes, critic=trained)
