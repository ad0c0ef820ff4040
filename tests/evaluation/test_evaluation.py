import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from awkward import ZOO, First, Last
from torch.utils.data import DataLoader, TensorDataset

import pcrobust
from pcrobust.data.official import PUBLISHED_DGCNN

POINTS, LABELS = pcrobust.make_shapes(40, size=96, seed=0)
DATA = POINTS, LABELS % 5


def run(models, data=DATA, suite=None, **options):
    return pcrobust.evaluate(models, data, suite, **{"progress": False, "severities": "mixed", **options})


def test_figures_against_a_plain_loop(trained, shapes):
    (points, labels), other = shapes, pcrobust.defend(trained, "sor")
    report = run({"a": trained, "b": other}, shapes, ["add_global", "rotate"], severities=[2, 5], batch_size=7)
    with torch.no_grad():
        inputs = [[pcrobust.corrupt(points, kind, s, seed=0) for s in (2, 5)] for kind in ("add_global", "rotate")]
        wrong = np.array([[[f(x).argmax(1) != labels for x in row] for row in inputs] for f in (trained, other)], float)
    assert report.error("b", "rotate", 5) == pytest.approx(wrong[1, 1, 1].mean())
    assert report.error("a") == pytest.approx(wrong[0].mean())
    assert report.mce("b") == pytest.approx((wrong[1].mean((1, 2)) / wrong[0].mean((1, 2))).mean())
    paired = (wrong[1] - wrong[0]).mean((0, 1))
    value, low, high = report.difference("b", "a")
    assert (value, high - low) == pytest.approx(
        (paired.mean(), 2 * 1.96 * paired.std(ddof=1) / math.sqrt(48)), rel=1e-3
    )


def test_wilsons_interval():
    report = run(lambda p: torch.eye(5)[[0] * len(p)], suite={})
    assert report.interval("model", "clean") == pytest.approx((0.75, 0.5981, 0.8581), abs=1e-4)


def test_the_published_test_vector():
    accuracies = [0.8619, 0.62096, 0.39993, 0.79174, 0.61291, 0.56405, 0.79452, 0.70458]
    report = run(Last())
    report.errors = [[[round((1 - accuracy) * 1e5)] for accuracy in accuracies]]
    report.scored, report.published = [[100_000]] * 8, PUBLISHED_DGCNN["scanobjectnn-c"]
    assert report.mce("model") == 0.969


def test_every_model_gets_the_same_shuffled_inputs():
    seen = {"a": [], "b": []}
    models = {name: lambda p, log=log: log.append(p.clone()) or p.amax(1).repeat(1, 2) for name, log in seen.items()}
    run(models, suite={"marked": lambda p: torch.cat([p, torch.full_like(p[:, :1], 9)], 1)})
    assert all(torch.equal(a, b) for a, b in zip(seen["a"], seen["b"], strict=True))
    marked = torch.cat([batch for batch in seen["a"] if batch.shape[1] == 97])
    assert len(marked[..., 0].argmax(1).unique()) > 10


def test_all_forms_of_data_agree():
    model, dataset = ZOO["random"].build(), TensorDataset(*DATA)
    state, expected = torch.get_rng_state(), run(model)
    forms = dataset, DataLoader(dataset, 6), list(dataset), (POINTS.numpy(), DATA[1].tolist()), (POINTS.mT, DATA[1])
    assert all(run(model, form) == expected for form in forms) and torch.equal(torch.get_rng_state(), state)
    assert run(model, limit=9).clouds == run(model, DataLoader(dataset, 6, shuffle=True), limit=9).clouds == 9


@pytest.mark.parametrize("name", ["channels-first", "fixed N", "dict", "minimum N, no B = 1"])
def test_awkward_models(name):
    model = ZOO[name].build()
    expected = pcrobust.defend(model, [])(POINTS.mT if ZOO[name].first else POINTS)
    expected = (pcrobust._adapter.outputs.scores_of(expected).argmax(1) == DATA[1]).float().mean()
    assert run({"plain": model, "sor": pcrobust.defend(model, "sor")}).accuracy("plain") == pytest.approx(expected)


def test_a_model_that_accepts_the_wrong_layout():
    inner = First(lambda features: features.mean(2)).eval()
    labels = inner(POINTS.mT.contiguous()).argmax(1)
    assert run(lambda xyz: inner(xyz[:, :3].contiguous()), (POINTS, labels), {}).accuracy("model") == 1


def test_preprocessing_class_order_and_the_hint(trained, shapes):
    def foreign(points):
        return trained(points[..., [0, 2, 1]]).roll(1, 1)

    assert "up axis" in str(run(foreign, shapes, {}))
    fixed = run(foreign, shapes, {}, preprocess=lambda p: p[..., [0, 2, 1]], classes=[7, *range(7)])
    assert fixed.accuracy("model") == run(trained, shapes, {}).accuracy("model") and not fixed.notes


def test_a_dataset_that_draws_its_points():
    class Drawn(TensorDataset):
        def __getitem__(self, index):
            return POINTS[index, np.random.choice(96, 12)], DATA[1][index]

    model, state = Last(), np.random.get_state()[2]
    assert run(model, Drawn(*DATA)) == run(model, Drawn(*DATA)) and np.random.get_state()[2] == state


def test_exports_keep_names_as_text(tmp_path):
    name = "<b>$x_1$|50%</b>"
    report = run({name: Last(), "_second": Last()}, suite="modelnet40-c", limit=5)
    assert "<b>" not in report._repr_html_() + report.to_markdown() and r"\|" in report.to_markdown()
    assert (
        r"\$x\_1\$" in report.to_latex()
        and "hidden-point removal" in str(report)
        and f"baseline: {name}" in str(report)
    )
    assert report.to_dataframe().shape == (32, 6)
    report.plot().savefig(tmp_path / "report.png")
    report.save(tmp_path / "report.json")
    assert pcrobust.Report.load(tmp_path / "report.json") == report
    (tmp_path / "new.json").write_text(json.dumps({"format": "pcrobust.report", "version": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        pcrobust.Report.load(tmp_path / "new.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": POINTS}, "pair"),
        ({"data": (POINTS, LABELS[:3])}, "3 labels"),
        ({"data": (POINTS, LABELS)}, "only 5 classes"),
        ({"data": (POINTS.index_fill(0, torch.tensor(17), torch.nan), DATA[1])}, r"data\[17\]"),
        ({"suite": "imagenet-c"}, "modelnet-c"),
        ({"severities": [0]}, "between 1 and 5"),
        ({"baseline": "dgcnn"}, "baseline"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(Last(), **options)


SCRIPT = """
import os, sys, torch, pcrobust
data = pcrobust.make_shapes(40, size=96, seed=0)
torch.manual_seed(0)
model = pcrobust.models.PointNet(8, width=4)
report = pcrobust.evaluate(pcrobust.defend(model, "sor"), data, severities="mixed", batch_size=6, progress=False)
class Net(torch.nn.Linear):
    def forward(self, points):
        return super().forward(points).amax(1)
net = Net(3, 8)
pcrobust.fit(net, data, epochs=2, batch_size=8, lr=0.01, augment=None, seed=0, progress=False)
report.details["weights"] = net.weight.tolist()
report.save(sys.argv[1] + os.environ.get("RANK", ""))
"""


def test_two_processes_agree_with_one(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for prefix in ([], launcher):
        subprocess.run([sys.executable, *prefix, script, tmp_path / "report"], check=True, timeout=300)
    one, *two = (pcrobust.Report.load(tmp_path / f"report{rank}") for rank in ("", 0, 1))
    weights = one.details.pop("weights")
    for report in two:
        np.testing.assert_allclose(report.details.pop("weights"), weights, atol=1e-5)
        assert report == one
