"""`defend(model)` with no further choices."""

from pathlib import Path

import pytest
import torch

import pcrobust
from pcrobust.geometry.transforms import rotation

TURN = rotation(torch.tensor([0.3, -0.4, 0.2]))


def test_a_cloud_that_needs_nothing_gets_the_models_own_output(trained, shapes):
    robust, points = pcrobust.defend(trained), shapes[0]
    explanations = robust.explain(points)
    alone = torch.tensor([not found.actions for found in explanations])
    assert alone.float().mean() > 0.7 and sum(found.passes for found in explanations) <= 2 * len(points)
    torch.testing.assert_close(robust(points)[alone], trained(points)[alone])


def test_the_default_beats_no_defense_and_sor(trained, shapes):
    models = {"plain": trained, "sor": pcrobust.defend(trained, "sor"), "auto": pcrobust.defend(trained)}
    report = pcrobust.evaluate(models, shapes, severities="mixed", progress=False)
    assert report.error("auto") < report.error("sor") < report.error("plain")
    assert report.accuracy("auto") >= report.accuracy("plain") - 0.025


def test_clean_clouds_teach_it_what_is_usual(trained, shapes):
    tilted = shapes[0][:, :400] @ TURN
    naive, taught = pcrobust.defend(trained), pcrobust.defend(trained, clean=tilted[:32])
    turned = [sum("off the axes" in str(found) for found in robust.explain(tilted[32:])) for robust in (naive, taught)]
    assert turned[0] > 12 and turned[1] < 5


def test_it_wins_back_much_of_what_scans_lose(trained, shapes):
    models = {"plain": trained, "auto": pcrobust.defend(trained)}
    report = pcrobust.evaluate(
        models, [part[:32] for part in shapes], ["single_view", "floor", "heading"], severities=[3]
    )
    assert report.excess_error("auto", "plain") < 0.6 * report.excess_error("plain", "plain")


@pytest.mark.parametrize("radius", [1, 40])
def test_a_restored_cloud_has_the_frame_and_size_of_the_trusted_ones(trained, shapes, radius):
    robust = pcrobust.defend(lambda points: trained(points / radius), clean=radius * shapes[0][:16, :700])
    found = robust.explain(0.8 * radius * pcrobust.corrupt(shapes[0][20], "floor", 4, seed=0))
    restored = next(view.points for view in found.views if view.name == "restored")
    assert len(restored) == 700 and restored.norm(dim=1).max() == pytest.approx(radius, rel=0.05)


def test_explain_shows_what_was_removed_moved_and_added(trained, shapes):
    scan = pcrobust.corrupt(shapes[0][4], "floor", 4, seed=0)
    found = pcrobust.defend(trained).explain(scan)
    is_low = scan[:, 1] < scan[:, 1].min() + 0.03
    assert found.foreign[is_low].float().mean() > 0.6 and found.foreign[~is_low].float().mean() < 0.1
    assert len(found.added) > 100 and 0 < found.moved.max() < 0.1 and not found.moved[found.foreign].any()
    assert "restored" in str(found) and found.plot().axes


@pytest.mark.parametrize("count", [100, 400, 700])
def test_noisy_padding_does_not_make_strays_of_the_object(trained, shapes, count):
    padded = torch.cat([shapes[0][:6, :count], 1e-3 * torch.randn(6, 1024 - count, 3)], 1)
    for found in pcrobust.defend(trained).explain(padded):
        assert (found.keep & ~found.foreign)[:count].float().mean() > 0.8


def test_a_planted_cluster_that_looks_like_no_stray_is_left_out_of_a_view(data):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    model = pcrobust.load_weights(pcrobust.models.PointNet(), benchmarks / "weights/pointnet.safetensors")
    clouds = pcrobust.load_dataset(data / "modelnet40_1024", "train")
    trigger = pcrobust.Trigger.load(benchmarks / "triggers/pointnet-cluster.safetensors")
    points = torch.stack([clouds[row][0] for row in range(12)])
    found = pcrobust.defend(model).explain(trigger(points))
    sizes = [len(view.points) for own in found for view in own.views if view.name == "without detached parts"]
    assert len(sizes) >= 4 and max(sizes) < 1060
