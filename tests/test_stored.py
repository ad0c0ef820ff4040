"""What released versions stored still opens. The files in stored/ were written by them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from awkward import Last

import pcrobust
from pcrobust import models

STORED = Path(__file__).with_name("stored") / "0.4.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())
DATA = pcrobust.make_shapes(16, size=96, seed=0)


def net(seed=0):
    torch.manual_seed(seed)
    return models.PointNet(8, width=1)


def test_a_checkpoint_of_fit(tmp_path):
    def resume(labels):
        torch.manual_seed(0)
        return pcrobust.fit(Last(), (DATA[0], labels), epochs=4, batch_size=8, progress=False, checkpoint=path)

    path = shutil.copy(STORED / "fit.pt", tmp_path)
    with pytest.raises(ValueError, match="another run"):
        resume(DATA[1] % 4)
    assert torch.equal(pcrobust.load_weights(Last(), path).head.bias, torch.load(path)["model"]["head.bias"])
    for _ in range(2):
        assert resume(DATA[1] % 5) == [pytest.approx(row, 1e-4) for row in EXPECTED["history"]]


def test_a_checkpoint_of_evaluate_and_a_report(tmp_path):
    model, suite = net(), {"jitter": "jitter", "halved": lambda points: points / 2}
    both, path = {"plain": model, "sor": pcrobust.defend(model, "sor")}, shutil.copy(STORED / "evaluate.json", tmp_path)
    options = {"severities": "mixed", "batch_size": 4, "progress": False, "checkpoint": path}
    with pytest.raises(ValueError, match="another checkpoint"):
        pcrobust.evaluate(both, (DATA[0], DATA[1] * 0), suite, **options)
    resumed, stored = pcrobust.evaluate(both, DATA, suite, **options), pcrobust.Report.load(STORED / "report.json")
    assert (resumed.errors, resumed.products) == (stored.errors, stored.products)


def test_a_trigger():
    trigger = pcrobust.Trigger.load(STORED / "trigger.safetensors")
    torch.testing.assert_close(trigger.points, pcrobust.sphere_trigger(5).points)


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_adapters(name, tolerance):
    backbone, dtype = models.PointTransformer(models.TransformerConfig(4, 1, 1, 8, 8, 2, 4)), getattr(torch, name)
    pcrobust.load_weights(backbone, STORED / "backbone.safetensors").to(dtype)
    model = pcrobust.psft(backbone, 8, selection="backbone", train_norms=name == "float32")
    scores = model.load_adapter(STORED / f"adapter-{name}.safetensors").eval()(DATA[0][:1].to(dtype))
    torch.testing.assert_close(scores.float(), torch.tensor(EXPECTED[name]), atol=tolerance, rtol=0)


def test_a_calibration():
    stored, direct = torch.load(STORED / "calibrated.pt"), pcrobust.defend(net(1))
    direct.load_state_dict(stored)
    expected = stored | {"calibration.limit_values": stored["calibration.limit_values"][[0, 1, 2, 4, 5]]}  # no noise
    for robust in (direct, pcrobust.load_weights(pcrobust.defend(net(1)), STORED / "calibrated.pt")):
        assert all(torch.equal(robust.state_dict()[name], value) for name, value in expected.items())
        torch.testing.assert_close(robust(DATA[0][3:5]), pcrobust.defend(net(), clean=DATA[0][:3])(DATA[0][3:5]))
    with pytest.raises(ValueError, match="upgrade"):
        direct.load_state_dict(stored | {"calibration.version": torch.tensor(99)})
