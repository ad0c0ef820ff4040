"""What runs on a GPU, in plain torch, against the CPU's kernels. And padding changes nothing."""

import contextlib
import functools

import pytest
import torch
from awkward import Last
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import pcrobust
from pcrobust.corruptions.catalogue import ON_HOST
from pcrobust.testing import clouds

MODEL, CLEAN = Last().double().eval(), pcrobust.make_shapes(3, size=64, seed=0)[0].double()
FUNCTIONS = {
    "knn": lambda points: pcrobust.knn(points, 3).indices,
    "farthest_point_sample": lambda points: pcrobust.farthest_point_sample(points, 9),
    "graph_wavelets": pcrobust.graph_wavelets,
    "ball_segments": pcrobust.ball_segments,
    "voxel_segments": pcrobust.voxel_segments,
    "stray_select": pcrobust.stray_select,
    "attached_select": pcrobust.attached_select,
    "sor_select": pcrobust.sor_select,
    "srs_select": functools.partial(pcrobust.srs_select, seed=0),
    "refocus_select": functools.partial(pcrobust.refocus_select, MODEL),
    "cvar_select": functools.partial(pcrobust.cvar_select, MODEL, steps=2, copies=2),
    "purify_select": functools.partial(pcrobust.purify_select, MODEL, clean=CLEAN, geometry=False, grow=False),
}


@contextlib.contextmanager
def without_kernels():
    with pytest.MonkeyPatch.context() as patch:
        for module in (
            "geometry.neighbors",
            "geometry.sampling",
            "geometry.graph",
            "geometry.segments",
            "geometry.planes",
            "geometry.surface",
            "corruptions.point_hashes",
            "repairs.restorer",
            "repairs.pose",
        ):
            patch.setattr(f"pcrobust.{module}.has_kernels", lambda values: False)
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=6)
@given(points=clouds(min_points=30, max_points=120), cut=st.integers(1, 20))
def test_unequal_clouds_with_and_without_kernels(name, points, cut):
    function, ragged = FUNCTIONS[name], [cloud[cut * place // 2 :] for place, cloud in enumerate(points)]
    expected = [function(cloud) for cloud in ragged]
    torch.testing.assert_close(list(function(ragged)), expected)
    with without_kernels():
        torch.testing.assert_close(list(function(ragged)), expected)


@pytest.mark.parametrize("name", pcrobust.CORRUPTIONS)
def test_corruptions_without_kernels(name, shapes):
    expected = pcrobust.corrupt(shapes[0][:3], name, 4, seed=2**63 + 5)
    with without_kernels():
        torch.testing.assert_close(pcrobust.corrupt(shapes[0][:3], name, 4, seed=2**63 + 5), expected)


@pytest.mark.parametrize("name", sorted(set(pcrobust.CORRUPTIONS) - ON_HOST))
def test_corruptions_make_nothing_on_the_default_device(name, shapes):
    with without_kernels(), torch.device("meta"):
        assert pcrobust.corrupt(shapes[0][:2], name, 4, seed=0).is_cpu


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_the_default_launches_no_more_for_a_larger_batch(shapes, monkeypatch):
    monkeypatch.setattr("pcrobust.geometry.neighbors._PAIRS_A_CHUNK", {"cpu": 2**27})  # as on a GPU
    monkeypatch.setattr("pcrobust._adapter.runner._POINTS_A_CPU_CALL", 2**20)
    kinds = ("floor", "rotate", "add_global", "heading")
    some = torch.cat([pcrobust.corrupt(shapes[0][4:5, :300], kind, 4, seed=0)[:, -300:] for kind in kinds])
    robust, counts = pcrobust.defend(lambda points: 3 * points.amax(1)), []
    for copies in (1, 1, 4):
        with without_kernels(), torch.no_grad(), Operations() as operations:
            robust(some.repeat(copies, 1, 1))
        counts.append(operations.count)
    assert 1000 < counts[2] <= 1.02 * counts[1]
