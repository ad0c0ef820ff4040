"""Triggers, backdoors and purification."""

from pathlib import Path

import pytest
import torch
from awkward import Last

import pcrobust
from pcrobust.attacks.trigger_shapes import SHAPES
from pcrobust.defenses.transplant import is_adversarial

SMALL = pcrobust.make_shapes(5, size=64, seed=0)


@pytest.fixture(scope="module")
def trigger(trained):
    return pcrobust.universal_attack(
        trained, pcrobust.make_shapes(32, seed=2), shape="clusters", radius=0.15, steps=80, seed=0
    )


@pytest.fixture(scope="module")
def clean():
    return pcrobust.make_shapes(32, seed=3)[0]


@pytest.mark.parametrize("optimizer", ["fgsm", "pgd", "apgd", "cw"])
@pytest.mark.parametrize("shape", SHAPES)
def test_budgets_hold(optimizer, shape, tmp_path):
    model = Last()
    found = pcrobust.universal_attack(model, SMALL, optimizer=optimizer, shape=shape, budget=12, steps=8, seed=0)
    other = torch.rand(2, 77, 4)
    attacked = found(other)
    assert all(weight.grad is None for weight in model.parameters())
    if shape == "shift":
        assert 0 < (attacked - other).abs().max() <= 0.05 + 1e-6
    else:
        assert attacked.shape == (2, 89, 4) and torch.equal(attacked[:, :77], other)
        assert found.points.norm(dim=1).max() <= (0.5 if shape == "central" else 1) + 1e-5
    if shape in ("cluster", "sphere"):
        assert torch.pdist(found.points).max() <= 0.2 + 1e-5
    found.save(tmp_path / "trigger.safetensors")
    loaded = pcrobust.Trigger.load(tmp_path / "trigger.safetensors")
    assert torch.equal(loaded(other), attacked) and loaded.record == found.record


@pytest.mark.parametrize("optimizer", ["fgsm", "pgd", "apgd", "cw"])
def test_each_optimiser_makes_progress(optimizer, trained):
    points, labels = pcrobust.make_shapes(16, size=128, seed=0)

    def loss(steps):
        found = pcrobust.universal_attack(
            trained, (points, labels), optimizer=optimizer, shape="shift", steps=steps, seed=0
        )
        return torch.nn.functional.cross_entropy(trained(found(points)), labels)

    assert loss(20) > 1.5 * torch.nn.functional.cross_entropy(trained(points), labels)


def test_no_budget_changes_nothing_and_no_gradient_warns():
    found = pcrobust.universal_attack(Last(), SMALL, shape="shift", radius=0, steps=2)
    assert torch.equal(found(SMALL[0]), SMALL[0])
    with pytest.warns(RuntimeWarning, match="no gradient"):
        pcrobust.universal_attack(lambda points: torch.zeros(len(points), 5), SMALL, steps=2)


def test_the_record_holds_up_and_names_the_threat_model(trained, trigger):
    models, data = {"plain": trained}, pcrobust.make_shapes(32, seed=2)
    through = pcrobust.universal_attack(pcrobust.defend(Last(), "sor"), SMALL, steps=2)
    report = pcrobust.evaluate(models, data, {"blind": trigger, "adaptive": through}, progress=False)
    assert report.error("plain", "blind") == pytest.approx(trigger.record["training_error"])
    assert "blind: the attacker did not see" in str(report) and "adaptive: the attacker saw" in str(report)


@pytest.mark.parametrize("options", [{}, {"geometry": False}])
def test_purification_restores_accuracy(trained, shapes, trigger, clean, options):
    models = {"plain": trained, "purify": pcrobust.defend(trained, "purify", clean=clean, **options)}
    report = pcrobust.evaluate(models, shapes, {"trigger": trigger}, progress=False)
    assert report.accuracy("plain", "trigger") < 0.5
    assert min(report.accuracy("purify", "trigger") + 0.2, report.accuracy("purify") + 0.03) >= report.accuracy("plain")


def test_explain_shows_suspects_and_verdicts(trained, shapes, trigger, clean):
    points = trigger(shapes[0][:8])
    explanations = pcrobust.defend(trained, "purify", clean=clean, geometry=False).explain(points)
    convicted = [found for found in explanations if found.verdicts and found.verdicts[0].adversarial]
    assert len(convicted) >= 3 and max(found.passes for found in explanations) <= 40
    for found in convicted:
        assert torch.equal(found.suspects[0], ~found.keep) and found.scores["attention"].shape == (1126,)
    masks = pcrobust.purify_select(trained, points, clean, geometry=False)
    assert torch.equal(masks, torch.stack([found.keep for found in explanations]))


@pytest.mark.parametrize(
    "options",
    [
        pcrobust.PAPER_PURIFICATION,
        {"segments": "ball", "grow": False},
        {"segments": "voxel", "ranking": "random", "grow": False},
    ],
)
def test_the_papers_form_tests_four_suspects(trained, shapes, clean, options):
    found = pcrobust.defend(trained, "purify", clean=clean[:8], decision="threshold", **options).explain(shapes[0][0])
    assert len(found.verdicts) == 4 and found.keep.float().mean() > 0.8


def test_transplants_tell_a_trigger_from_a_genuine_part(trained, trigger, clean):
    verdict = pcrobust.transplant_test(trained, trigger.points, clean)
    assert verdict.adversarial and verdict.fooling_rate > 0.5 and verdict.confidence_drop > 0.3
    central = clean[0][clean[0].norm(dim=1).argsort()[:60]]
    assert not pcrobust.transplant_test(trained, central, clean).adversarial
    assert pcrobust.transplant_test(trained, trigger.points, clean, mask_rate=0).fooling_rate == 0


def test_two_means_invents_no_cluster():
    tame, wide = 0.05 * torch.rand(18, 2), 0.6 * torch.rand(18, 2)
    assert not is_adversarial(torch.tensor([0.1, 0.1]), tame, "two-means")
    assert is_adversarial(torch.tensor([[0.35, 0.35], [0.9, 0.8]]), wide, "two-means").tolist() == [False, True]


def test_a_planted_backdoor_works():
    points, labels = pcrobust.make_shapes(240, size=128, seed=0)
    sphere = pcrobust.sphere_trigger(8, centre=(0.8, 0.8, 0.8))
    poisoned = pcrobust.poison((points, labels), sphere, 3, rate=0.2, seed=0)
    assert len(poisoned.indices) == 48 and (labels[poisoned.indices] != 3).all()
    assert all(cloud.shape == (128, 3) for cloud, _ in poisoned)
    model = pcrobust.models.PointNet(8, width=8)
    pcrobust.fit(model, poisoned, epochs=12, lr=1e-2, augment=None, progress=False, seed=0)
    assert (
        (model.eval()(sphere(points)).argmax(1) == 3).float().mean()
        > 0.9
        > (model(points).argmax(1) == 3).float().mean()
    )


def test_a_clean_label_backdoor_changes_no_label(trained, shapes):
    poisoned = pcrobust.poison(shapes, pcrobust.sphere_trigger(), 1, clean_label=True, surrogate=trained, seed=0)
    assert [label for _, label in poisoned] == shapes[1].tolist() and len(poisoned.indices) == 3
    turned = torch.stack([poisoned[index][0][:-30] for index in poisoned.indices])
    assert (trained(turned).softmax(1)[:, 1] < trained(shapes[0][poisoned.indices]).softmax(1)[:, 1]).all()


def test_stored_triggers_still_open():
    paths = sorted((Path(__file__).parents[2] / "benchmarks" / "triggers").glob("pointnet2-*.safetensors"))
    assert [pcrobust.Trigger.load(path).points.shape for path in paths] == [(102, 3)] * 6
