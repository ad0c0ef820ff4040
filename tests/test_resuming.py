"""A resumed run gives what a fresh one would, or is refused with nothing changed."""

import copy
import functools

import pytest
import torch
from awkward import Last
from torch.utils.data import DataLoader, TensorDataset

import pcrobust
from pcrobust import models
from pcrobust._core import processes

POINTS, LABELS = pcrobust.make_shapes(24, size=96, seed=0)
LABELS = LABELS % 5
LAST_MOVED = torch.cat([POINTS[:-1], 2 * POINTS[-1:]])
LAST_RELABELLED = torch.cat([LABELS[:-1], LABELS[:1]])


def tuned(backbone_seed=0, seed=0, dtype=torch.float32, **options):
    torch.manual_seed(backbone_seed)
    backbone = models.PointTransformer(models.TransformerConfig(12, 1, 2, 8, 8, 4, 12)).to(dtype)
    torch.manual_seed(seed)
    return pcrobust.psft(backbone, 5, selection=False, **options)


def train(model, data=(POINTS, LABELS), **options):
    defaults = {"epochs": 4, "batch_size": 8, "progress": False, "seed": 0, "augment": lambda points: 1.1 * points}
    return pcrobust.fit(model, data, **defaults | options)


def interrupted(model, path, **options):
    with pytest.raises(ZeroDivisionError):
        train(model, checkpoint=path, callback=lambda record: 1 / (3 - record["epoch"]), **options)


def state(model):
    return [value.tolist() for value in model.state_dict().values()]


def pretrained():
    train(model := tuned(), epochs=3, lr=0.1)
    return model


OTHER_FITS = {
    "one cloud": (tuned, {"data": (LAST_MOVED, LABELS)}),
    "one label": (tuned, {"data": (POINTS, LAST_RELABELLED)}),
    "seed": (tuned, {"seed": 1}),
    "lambda": (tuned, {"augment": lambda points: 1.2 * points}),
    "forward": (tuned, {"forward": lambda model, points: 2 * model(points)}),
    "autocast": (tuned, {"mixed_precision": True}),
    "validation": (tuned, {"validation": (POINTS, LABELS)}),
    "precision": (functools.partial(tuned, dtype=torch.float64), {}),
    "backbone": (functools.partial(tuned, 1), {}),
    "frozen layers": (functools.partial(tuned, train_norms=True), {}),
    "a setting of the model": (functools.partial(tuned, concentration=9), {}),
    "trained weights": (pretrained, {}),
}


@pytest.mark.parametrize("change", OTHER_FITS)
def test_fit_refuses_another_run(change, tmp_path):
    interrupted(tuned(), path := tmp_path / "run.pt")
    model, options = OTHER_FITS[change][0](), OTHER_FITS[change][1]
    before = state(model), path.read_bytes()
    with pytest.raises(ValueError, match="another run"):
        train(model, checkpoint=path, **options)
    assert (state(model), path.read_bytes()) == before


@pytest.mark.parametrize("name", ["run.pt", "run.safetensors"])
def test_fit_resumes_in_a_new_script(name, tmp_path):
    def renamed(points):
        return 1.1 * points

    expected = train(whole := tuned())
    interrupted(tuned(), tmp_path / name)
    assert train(again := tuned(seed=1), checkpoint=tmp_path / name, augment=renamed) == expected
    assert state(again) == state(whole) == state(pcrobust.load_weights(tuned(), tmp_path / name))


def test_fit_resumes_the_same_model_after_half_an_epoch(tmp_path):
    steps, model = iter(range(7, -99, -1)), tuned()
    with pytest.raises(ZeroDivisionError):
        train(model, checkpoint=tmp_path / "run.pt", augment=lambda points: (1 / next(steps), 1.1 * points)[1])
    assert train(model, checkpoint=tmp_path / "run.pt") == train(tuned())


def test_fit_resumes_a_loader_with_its_own_generator(tmp_path):
    def loader():
        return DataLoader(TensorDataset(POINTS, LABELS), 8, shuffle=True, generator=torch.Generator().manual_seed(0))

    interrupted(tuned(), tmp_path / "run.pt", data=loader())
    assert train(tuned(), loader(), checkpoint=tmp_path / "run.pt") == train(tuned(), loader())


def score(model, data=(POINTS, LABELS), suite=None, **options):
    suite = suite or {"jitter": "jitter", "noisy": lambda points: points + torch.randn_like(points)}
    return pcrobust.evaluate(model, data, suite, **{"severities": [1], "batch_size": 8, "progress": False} | options)


def test_evaluate_resumes_without_scoring_everything_again(tmp_path):
    model, seen = Last(), []
    expected = score(model)

    def stop(module, inputs):
        if len(seen) > 60:
            raise KeyboardInterrupt
        seen.extend(inputs[0])

    with model.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        score(model, checkpoint=tmp_path / "run.json")
    seen.clear()
    with model.register_forward_pre_hook(stop):
        assert score(model, checkpoint=tmp_path / "run.json") == expected
    assert score(copy.deepcopy(model), checkpoint=tmp_path / "run.json") == expected


OTHER_EVALUATIONS = {
    "one cloud": {"data": (LAST_MOVED, LABELS)},
    "one label": {"data": (POINTS, LAST_RELABELLED)},
    "a shorter loader": {"data": DataLoader(TensorDataset(POINTS[:16], LABELS[:16]), 4)},
    "forward": {"forward": lambda model, points: model(points).flip(1)},
    "lambda": {"suite": {"jitter": "jitter", "noisy": lambda points: points + 2 * torch.randn_like(points)}},
    "preprocess": {"preprocess": lambda points: points.clamp(min=-2.5)},
    "classes": {"classes": [1, 0, 2, 3, 4]},
    "severities": {"severities": [2]},
    "size": {"size": 64},
}


@pytest.mark.parametrize("change", OTHER_EVALUATIONS)
def test_evaluate_refuses_another_run(change, tmp_path):
    model, path, options = Last(), tmp_path / "run.json", dict(OTHER_EVALUATIONS[change])
    score(pcrobust.defend(model, "sor"), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another checkpoint"):
        score(pcrobust.defend(model, "sor", size=options.pop("size", None)), checkpoint=path, **options)
    assert path.read_bytes() == before


def test_a_longer_loader_carries_on(tmp_path):
    model = Last()
    short, long = (DataLoader(TensorDataset(POINTS[:count], LABELS[:count]), 4) for count in (16, 24))
    score(model, short, checkpoint=tmp_path / "run.json")
    assert score(model, long, checkpoint=tmp_path / "run.json") == score(model, long)


def test_tensors_go_to_a_device_that_the_process_group_takes(monkeypatch):
    for config, device in (("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")):
        monkeypatch.setattr(torch.distributed, "get_backend_config", lambda config=config: config)
        assert processes._for_backend(torch.ones(1)).device.type == device
