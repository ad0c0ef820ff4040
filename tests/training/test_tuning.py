"""Training, PSFT and its baselines."""

import argparse
import copy
import itertools

import pytest
import torch
from awkward import First
from torch import nn
from torch.nn import functional

import pcrobust
from pcrobust import models

DATA = pcrobust.make_shapes(16, size=96, seed=0)
SWITCHES = [dict(zip(("selection", "prompts", "filter"), on)) for on in itertools.product([True, False], repeat=3)]


def tiny(seed=0):
    torch.manual_seed(seed)
    return models.PointTransformer(models.TransformerConfig(12, 2, 2, 8, 8, 4, 12))


def train(model, data=DATA, **options):
    return pcrobust.fit(model, data, **{"epochs": 1, "batch_size": 8, "progress": False, "seed": 0, **options})


def same(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def trainable(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def test_fit_learns_on_the_papers_schedule():
    model = models.PointNet(8, width=8).eval()
    history = train(model, epochs=60, lr=1e-2, validation=DATA, augment=None)
    rates = [record["lr"] for record in history]
    assert history[-1]["validation_accuracy"] == 1 and not model.training
    assert rates[:3] == sorted(rates[:3]) and rates[2] == pytest.approx(1e-2) and rates[2:] == sorted(rates[2:])[::-1]


@pytest.mark.parametrize("options", [{"select": True}, {"mixed_precision": True}, {"augment": pcrobust.wolfmix}])
def test_resuming_is_exact(options, tmp_path):
    data, path = (DATA[0][:9], DATA[1][:9] % 5), tmp_path / "run.pt"
    whole = First(output=lambda logits, features: (logits.log_softmax(1), features))
    broken, resumed, plain = (copy.deepcopy(whole) for _ in range(3))
    expected = train(whole, data, epochs=4, **options)
    with pytest.raises(ZeroDivisionError):
        train(broken, data, epochs=4, checkpoint=path, callback=lambda record: 1 / (2 - record["epoch"]), **options)
    assert train(resumed, data, epochs=4, checkpoint=path, seed=None, **options) == expected and same(resumed, whole)
    assert train(plain, data, epochs=4) != expected and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="epochs"):
        train(resumed, data, epochs=5, checkpoint=path, **options)
    with pytest.raises(ValueError, match="augment"):
        train(resumed, data, epochs=4, checkpoint=path, **{**options, "augment": None})


def test_a_failed_write_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full_disk(content, path):
        path.write_bytes(b"half")
        raise OSError("disk full")

    def fill_up(record):
        if record["epoch"] == 2:
            monkeypatch.setattr(torch, "save", full_disk)

    with pytest.raises(OSError, match="disk full"):
        train(models.PointNet(8, width=2), epochs=3, checkpoint=tmp_path / "run.pt", callback=fill_up)
    assert len(torch.load(tmp_path / "run.pt")["history"]) == 1


def test_feature_filter():
    tokens, down, up = torch.randn(4000, 2, 6), torch.randn(6, 2), torch.randn(2, 6)
    filtered = functional.gelu(tokens @ down) @ up
    torch.testing.assert_close(pcrobust.feature_filter(tokens, down, up, alpha=0.2), 0.2 * tokens + 0.8 * filtered)
    torch.testing.assert_close(pcrobust.feature_filter(tokens, down, up), (tokens + filtered) / 2)
    alphas = pcrobust.feature_filter(torch.ones(4000, 2, 6), down * 0, up, training=True).flatten(1)
    assert (alphas == alphas[:, :1]).all() and alphas.var() == pytest.approx(1 / 8, rel=0.05)


@pytest.mark.parametrize(
    "options", [*SWITCHES, {"selection": "backbone"}, {"selection": First()}, {"filter_first": False}], ids=str
)
def test_psft_trains_and_what_is_frozen_stays(options, tmp_path):
    backbone = tiny()
    model = pcrobust.psft(backbone, 8, **options)
    before = copy.deepcopy(model)
    train(model, epochs=2)
    assert same(model.backbone, backbone) and all(weight.requires_grad for weight in backbone.parameters())
    for name, weight in model.named_parameters():
        assert torch.equal(weight, before.get_parameter(name)) != weight.requires_grad, name
    model.eval().save_adapter(tmp_path / "adapter.safetensors")
    loaded = pcrobust.psft(backbone, 8, **options).load_adapter(tmp_path / "adapter.safetensors").eval()
    torch.testing.assert_close(loaded(DATA[0][2:3].flip(1)), model(DATA[0])[2:3])


def test_psft_at_test_time_is_its_documented_parts(trained, shapes):
    points = pcrobust.corrupt(shapes[0][:3], "add_global", 3, seed=0)
    model = pcrobust.psft(tiny(), 8, selection=trained, consult_selector=True).eval()
    for cloud, scores in zip(points, model(points)):
        cleaned = cloud[pcrobust.stray_select(cloud)]
        views = cleaned[pcrobust.refocus_select(trained, cleaned)][None], cleaned[None]
        own, whole, third, second = (part(view).log_softmax(1) for part in (model.classify, trained) for view in views)
        torch.testing.assert_close(scores, (own + whole + second + third)[0] / 4)
    model.both_views = False
    torch.testing.assert_close(model(points[-1:]), (2 * own + second) / 3)
    model = pcrobust.psft(tiny(), 8, selection=trained, remove_strays=False).eval()
    selected = points[0, pcrobust.refocus_select(trained, points[0])]
    torch.testing.assert_close(model(points[:1]), model.classify(selected[None]))


@pytest.mark.parametrize("own", [False, True])
def test_train_norms_changes_only_norms_and_positions(own, tmp_path):
    backbone = Own() if own else tiny()
    model = pcrobust.psft(backbone, 8, train_norms=True)
    train(model, epochs=2)
    for name, value in model.backbone.state_dict().items():
        assert torch.equal(value, backbone.state_dict()[name]) != any(map(name.count, ("norm", "pos", "cls"))), name
    model.save_adapter(tmp_path / "adapter.safetensors")
    assert same(pcrobust.psft(backbone, 8, train_norms=True).load_adapter(tmp_path / "adapter.safetensors"), model)
    with pytest.raises(ValueError, match="does not fit"):
        pcrobust.psft(backbone, 8).load_adapter(tmp_path / "adapter.safetensors")


def test_train_norms_passes_over_members_that_are_no_weights():
    backbone = Own()
    backbone.cls_token, backbone.norm = None, nn.RMSNorm(8)
    backbone.register_buffer("pos_embed", torch.zeros(8))
    thawed = pcrobust.psft(backbone, 8, train_norms=True).backbone
    assert thawed.norm.weight.requires_grad and not thawed.pos_embed.requires_grad


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_new_parts_take_the_backbones_precision(dtype):
    backbone, selector = tiny().to(dtype), First()
    frozen = pcrobust.psft(backbone, 8, selection=selector)
    for model in (frozen, pcrobust.psft(backbone, 8), pcrobust.fine_tune(backbone, 8, "vpt")):
        train(model)
        assert model.eval()(DATA[0].to(dtype)).dtype == dtype and same(model.backbone, backbone)
    assert same(frozen.selector, selector)


def test_the_selector_learns_inside_another_module():
    model = pcrobust.psft(tiny(), 8)
    before = copy.deepcopy(model.selector.head[2])
    train(nn.Sequential(model))
    assert not same(model.selector.head[2], before)


@pytest.mark.parametrize("scale", [1, 4096])
def test_the_selector_learns_in_a_users_own_loop(scale):
    model, targets, seen = pcrobust.psft(tiny(), 8), torch.eye(8)[DATA[1]].lerp(torch.eye(8)[DATA[1].flip(0)], 0.3), []
    with model.selector.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        loss = scale * functional.cross_entropy(model(DATA[0]), targets)
    weights = list(model.selector.parameters())
    expected = torch.autograd.grad(scale * functional.cross_entropy(seen[-1], targets), weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, atol=1e-5 * scale, rtol=1e-3)
    assert same(copy.deepcopy(model), model) and torch.equal(model.pop_auxiliary_scores()[0], seen[-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_trains(dtype):
    backbone, plain = tiny().to(dtype), models.PointNet(8, width=2).to(dtype)
    model, before = pcrobust.psft(backbone, 8, train_norms=True), copy.deepcopy(plain)
    train(model), train(plain, lr=1e-2)
    assert (model.backbone.norm.weight != 1).all() and model.backbone.norm.weight.dtype == torch.float32
    assert all(weight.isfinite().all() for weight in (*model.parameters(), *plain.parameters()))
    assert not same(plain, before) and plain(DATA[0].to(dtype)).dtype == dtype


def test_coloured_backbones_get_colours_from_0_to_1():
    backbone = models.PointTransformer(models.TransformerConfig(12, 1, 2, 8, 8, 4, 12, colour=True)).eval()
    xyz, colours, normals = DATA[0], torch.rand(16, 96, 3), functional.normalize(torch.randn(16, 96, 3), dim=-1)
    for extras in ([255 * colours], [65535 * colours], [normals, 255 * colours], [colours, normals]):
        torch.testing.assert_close(backbone(torch.cat([xyz, *extras], -1)), backbone(torch.cat([xyz, colours], -1)))
    torch.testing.assert_close(backbone(torch.cat([xyz, normals], -1)), backbone(xyz))


def test_pretraining_weights_leave_every_generator_alone(tmp_path, monkeypatch):
    state = authors_format(models.backbone("point-mae").state_dict(), "point-mae")
    torch.save({f"MAE_encoder.{key}": value for key, value in state.items() if "cls" not in key}, tmp_path / "mae.pth")
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("CUDA was reseeded"))
    before = torch.get_rng_state()
    assert same(models.backbone("point-mae", tmp_path / "mae.pth"), models.backbone("point-mae", tmp_path / "mae.pth"))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_selector_of_other_classes_has_no_say(trained):
    assert pcrobust.psft(tiny(), 5, selection=trained).eval()(DATA[0]).shape == (16, 5)
    with pytest.raises(ValueError, match="same 5 classes"):
        pcrobust.psft(tiny(), 5, selection=trained, consult_selector=True).eval()(DATA[0])
    with pytest.raises(ValueError, match="needs a selector"):
        pcrobust.psft(tiny(), 5, selection="backbone", consult_selector=True)


@pytest.mark.parametrize("method", ["full", "head", "vpt", "adaptformer", "idpt"])
def test_baselines(method):
    backbone = tiny()
    model = pcrobust.fine_tune(backbone, 8, method)
    history = train(model, epochs=12, lr=5e-3, augment=None)
    assert history[-1]["loss"] < history[0]["loss"] and same(model.backbone.encoder, backbone.encoder) == (
        method != "full"
    )
    assert (trainable(model) > trainable(model.head)) == (method != "head")


def test_an_adapter_refuses_the_wrong_model(tmp_path):
    from safetensors.torch import load_file

    path = tmp_path / "adapter.safetensors"
    pcrobust.psft(tiny(), 8).save_adapter(path)
    assert not any(key.startswith("backbone") for key in load_file(path))
    for wrong, message in ((pcrobust.psft(tiny(1), 8), "another backbone"), (pcrobust.psft(tiny(), 9), "does not fit")):
        before = copy.deepcopy(wrong)
        with pytest.raises(ValueError, match=message):
            wrong.load_adapter(path)
        assert same(wrong, before)


class Own(nn.Module):
    width = 8

    def __init__(self):
        super().__init__()
        self.lift, self.norm = nn.Linear(3, 8), nn.LayerNorm(8)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(3))

    def embed(self, points):
        return self.lift(torch.cat([points.mean(1, keepdim=True), points], 1)), None


def test_a_users_backbone_gets_one_prompt_a_layer_without_growth():
    model, seen = pcrobust.psft(Own(), 8, selection=False, filter_first=False).eval(), []
    for block in model.backbone.blocks:
        block.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model.filter.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model(DATA[0])
    assert [tokens.shape[1] for tokens in seen] == [98, 98, 98, 97]
    torch.testing.assert_close(torch.stack([tokens[:, 1] for tokens in seen[:3]], 1), model.prompts(DATA[0]))


@pytest.mark.parametrize("method", ["auto", "refocus"])
def test_psft_can_be_defended(method):
    assert pcrobust.defend(pcrobust.psft(tiny(), 8), method)(DATA[0]).isfinite().all()


@pytest.mark.parametrize("name", models.BACKBONES)
def test_published_sizes_take_a_step(name):
    backbone = models.backbone(name, groups=16)
    model = pcrobust.psft(backbone, 40)
    assert trainable(model) <= 0.11 * trainable(backbone)
    before = model.prompts.layer_tokens.clone()
    train(model, (DATA[0][:2], DATA[1][:2]))
    assert (model.prompts.layer_tokens != before).any(1).all()


def authors_format(state, name):
    """Our keys as each release writes them."""
    stored = {}
    for key, value in state.items():
        value = value[..., None] if key.startswith("encoder") and value.ndim == 2 else value
        if name != "uni3d-b":
            stored[key.replace("blocks.", "blocks.blocks.").replace("bridge", "reduce_dim")] = value
        elif "qkv" in key:
            stored |= {"visual." + key.replace("qkv", f"{part}_proj"): v for part, v in zip("qkv", value.chunk(3))}
        else:
            key = "visual." * key.startswith("blocks") + "visual.fc_" * key.startswith("norm") + key
            stored[key.replace("bridge", "encoder2trans")] = value
    return {key: value for key, value in stored.items() if not key.endswith("k_proj.bias")}


@pytest.mark.parametrize(
    ("name", "entry", "prefix"),
    [
        ("point-mae", "base_model", "module.MAE_encoder."),
        ("point-bert", "base_model", "transformer_q."),
        ("ulip-2", "state_dict", "module.point_encoder."),
        ("uni3d-b", "module", "point_encoder."),
    ],
)
def test_checkpoints_in_the_authors_layouts(name, entry, prefix, tmp_path, monkeypatch):
    original, path = models.backbone(name, groups=8).eval(), tmp_path / "weights.pth"
    stored = {prefix + key: value for key, value in authors_format(original.state_dict(), name).items()}
    torch.save({entry: {**stored, "logit_scale": torch.ones(())}, "args": argparse.Namespace(lr=1)}, path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file: {("a/b", "c/d.pth"): path}[repo, file])
    loaded = models.backbone(name, "hf://a/b/c/d.pth", groups=8).eval()
    torch.testing.assert_close(loaded(DATA[0][:1]), original(DATA[0][:1]), atol=1e-4, rtol=1e-4)
    torch.save({entry: {key: value for key, value in stored.items() if "pos_embed.0" not in key}}, path)
    with pytest.raises(ValueError, match="2 missing, such as pos_embed"):
        models.backbone(name, path)


def test_pickled_code_is_refused(tmp_path):
    torch.save({"base_model": nn.Linear(1, 1)}, tmp_path / "code.pth")
    with pytest.raises(ValueError, match="torch.nn.modules.linear.Linear, which is pickled code"):
        models.backbone("point-mae", tmp_path / "code.pth")
