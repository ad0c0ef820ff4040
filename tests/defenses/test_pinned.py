"""The defended scores of 0.4.0 on the committed weights, for eight generated clouds with one kind of damage each."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pcrobust
from pcrobust import models

PINNED = {
    name: values.float()
    for name, values in load_file(Path(__file__).parents[1] / "stored/0.4.0/scores.safetensors").items()
}
MODELS = {"pointnet": models.PointNet, "pointnet2": models.PointNet2, "dgcnn": models.DGCNN}
MODELS |= {"pointconv": models.PointConv, "transformer": models.PatchTransformer}


@pytest.mark.parametrize("method", ["refocus", "sor", "srs", "cvar", "purify"])
@pytest.mark.parametrize("name", MODELS)
def test_predictions(name, method):
    model = pcrobust.load_weights(MODELS[name](), Path(__file__).parents[2] / f"benchmarks/weights/{name}.safetensors")
    options = {"purify": {"clean": PINNED["clean"]}, "srs": {"seed": 0}}.get(method, {})
    with torch.no_grad():
        scores = pcrobust.defend(model, method, **options)([PINNED[f"cloud {index}"] for index in range(8)])
    expected = PINNED[f"{name} {method}"]
    # On another processor, rounding can swap two points at the edge of a selection.
    assert (scores - expected).abs().amax(1).median() < 0.05
    assert (expected.amax(1) - expected.gather(1, scores.argmax(1, True))[:, 0]).max() < 0.2
