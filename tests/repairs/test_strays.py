"""The stray scorer, and the filters that act on it."""

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import pcrobust
from pcrobust.geometry.surface import Surface
from pcrobust.geometry.transforms import rotation
from pcrobust.repairs import strays
from pcrobust.testing import clouds


def gap(points, surface):
    return pcrobust.knn(surface, 1, queries=points).distances[..., 0]


def scores_of(points):
    surface = Surface(pcrobust.Clouds.of(points[None]))
    return surface.per_point(strays.stray_scores(surface))[0]


def test_noisy_padding_is_not_taken_for_the_object(shapes):
    padded = torch.cat([shapes[0][:8, :400], torch.zeros(8, 624, 3)], 1)
    for severity in (1, 3, 5):
        assert (
            pcrobust.stray_select(pcrobust.corrupt(padded, "jitter", severity, seed=0))[:, :400].float().mean() > 0.95
        )


def test_scores_ignore_rotation(shapes):
    dirty = pcrobust.corrupt(shapes[0][1], "add_local", 2, seed=0).double()
    turned = dirty @ rotation(torch.tensor([0.3, -1.4, 2.0]).double())
    np.testing.assert_allclose(scores_of(turned), scores_of(dirty), atol=0.01)


def test_strays_go_and_clean_clouds_stay(shapes):
    points = shapes[0]
    assert pcrobust.stray_select(points).all(1).float().mean() > 0.95
    dirty = pcrobust.corrupt(points, "add_global", 5, seed=0)
    keep = pcrobust.stray_select(dirty)
    assert keep[gap(dirty, points) > 0.2].float().mean() < 0.01 and keep[:, :1024].float().mean() > 0.97


@pytest.mark.parametrize("size", [1024, 12_000])
@pytest.mark.parametrize("distance", [2, 10, 1000])
def test_a_lone_outlier_goes_however_far_it_is(size, distance):
    outliers = distance * torch.nn.functional.normalize(torch.randn(8, 1, 3), dim=-1)
    keep = pcrobust.stray_select(
        torch.cat([pcrobust.make_shapes(8, size=size, seed=0)[0], outliers], 1), doubtful=False
    )
    assert keep[:, :-1].all() and not keep[:, -1].any()


def test_strays_cannot_hide_in_small_groups(shapes):
    centres = torch.nn.functional.normalize(torch.randn(12, 1, 3), dim=-1) * 0.3 + torch.tensor([0, 0.7, 0])
    groups = (centres + 0.004 * torch.randn(12, 7, 3)).flatten(0, 1)
    attacked = torch.cat([pcrobust.corrupt(shapes[0][3], "add_global", 1, seed=0), groups])
    assert not pcrobust.stray_select(attacked)[-84:].any()


def test_a_stick_through_a_chair_goes_and_its_legs_stay(shapes):
    stick = torch.linspace(-0.5, 0.5, 100)[:, None] * torch.tensor([0.3, 0.9, 0.2]) + 0.008 * torch.randn(100, 3)
    keep = pcrobust.stray_select(torch.cat([shapes[0][1], stick]))
    assert keep[1024:].float().mean() < 0.1 and keep[:1024].float().mean() > 0.98


def test_an_object_that_is_bushy_throughout_is_not_gutted():
    bush = torch.cat([0.2 * torch.randn(1000, 3), torch.tensor([[3.0, 0, 0]])])
    keep = pcrobust.stray_select(bush)
    assert not keep[-1] and keep.float().mean() > 0.7


@pytest.mark.parametrize("mesh", [trimesh.creation.uv_sphere(count=[20, 24]), trimesh.creation.torus(1, 0.4)])
def test_the_crowded_vertices_of_a_mesh_are_no_strays(mesh):
    assert pcrobust.stray_select(np.array(mesh.vertices)).all()


def test_without_doubtful_points_a_dense_part_stays(shapes):
    knob = 0.02 * torch.randn(80, 3) + torch.tensor([0, 0.4, 0])
    cloud = torch.cat([shapes[0][3], knob, torch.tensor([[0, -0.9, 0]])])
    assert not pcrobust.stray_select(cloud)[1024:].any()
    keep = pcrobust.stray_select(cloud, doubtful=False)
    assert keep[:-1].all() and not keep[-1]


def test_a_detached_cluster_goes_but_a_separate_part_stays(shapes):
    bed = shapes[0][3]
    keep = pcrobust.attached_select(torch.cat([bed, 0.03 * torch.randn(80, 3) + torch.tensor([0, 0.8, 0])]))
    assert keep[:1024].all() and not keep[1024:].any()
    sheet = torch.rand(1024, 3) * torch.tensor([1, 1, 0])
    sheet[sheet[:, 0] > 0.9, 0] += 0.3
    assert pcrobust.attached_select(sheet).all()


@given(clouds(min_points=1, max_batch=1), st.integers(0, 3))
def test_a_surface_holds_the_distinct_points_in_order(points, decimals):
    cloud = points[0, :, :3].numpy().round(decimals)
    surface = Surface(pcrobust.Clouds.of(torch.from_numpy(cloud)[None]))
    xyz, places = np.unique(cloud + 0, axis=0, return_inverse=True)
    assert np.array_equal(cloud[surface.clouds.rows[surface.valid].numpy()], xyz) and np.array_equal(
        surface.places[0], places
    )
