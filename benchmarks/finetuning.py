"""PSFT against the other ways to adapt a small transformer, pre-trained on 20 classes of ModelNet40, to all 40.

Every run has the same budget. `--full-size` uses Point-MAE's published size instead, and needs a GPU.
"""

import common
import torch
from safetensors.torch import load_file, save_file

import pcrobust
from pcrobust.models.transformer import pool_tokens

SWITCHES = {"s": "selection", "p": "prompts", "f": "filter"}
DEFAULT_INFERENCE = {"remove_strays": True, "consult_selector": True}
RUNS = {
    **{method: {"method": method} for method in ("full", "head", "vpt", "adaptformer", "idpt")},
    # The paper's parts that are on, with the paper's inference. With none it is "head".
    **{
        on: {name: False for key, name in SWITCHES.items() if key not in on}
        for on in ("s", "p", "f", "sp", "sf", "pf", "spf")
    },
    "psft": DEFAULT_INFERENCE,
    "psft,dgcnn": {**DEFAULT_INFERENCE, "selector": "dgcnn"},
    "psft,dgcnn-selector": {**DEFAULT_INFERENCE, "selector": "dgcnn-selector"},
    "psft,dgcnn+wolfmix": {**DEFAULT_INFERENCE, "selector": "dgcnn", "augment": pcrobust.wolfmix},
    "f,beta=1": {"selection": False, "prompts": False, "concentration": 1.0},
    "f,beta=1.5": {"selection": False, "prompts": False, "concentration": 1.5},
    "backbone-votes": {"selection": "backbone"},
    "filter-last": {"filter_first": False},
    "train-norms": {"train_norms": True},
    "growing-prompts": {"growing": True},
}
ALPHAS = (0.0, 0.25, 0.382, 0.5, 0.75, 1.0)


class GrowingPrompts(pcrobust.PSFT):
    """The released code's prompts: the same one goes in before every block, and none is ever removed."""

    def classify(self, points):
        tokens, positions = self.backbone.embed(points)
        tokens, prompt = self._filtered(tokens, True), self.prompts(points)[:, :1]
        for depth, block in enumerate(self.backbone.blocks):
            tokens = block(torch.cat([prompt, tokens[:, :depth], tokens[:, depth:] + positions], 1))
        tokens = self.backbone.norm(tokens)
        depth = len(self.backbone.blocks)
        return self.head(pool_tokens(tokens.roll(-depth, 1)))


def pretrained(data, full_size):
    if not full_size:
        return common.trained("transformer-half").backbone
    path, model = (
        common.CACHE / "point-mae-half.safetensors",
        pcrobust.fine_tune(pcrobust.models.backbone("point-mae"), 20),
    )
    if not path.exists():
        points, labels = common.modelnet(data, "train")
        even = labels % 2 == 0
        half = points[even].to(common.DEVICE), labels[even] // 2
        pcrobust.fit(
            model.to(common.DEVICE), half, epochs=12, batch_size=128, warmup_epochs=2, mixed_precision=True, seed=0
        )
        path.parent.mkdir(exist_ok=True)
        save_file(model.backbone.state_dict(), path)
    model.backbone.load_state_dict(load_file(path))
    return model.backbone.to(common.DEVICE)


def build(backbone, method=None, selector="pointnet-selector", growing=False, train_norms=False, **options):
    if method:
        return pcrobust.fine_tune(backbone, 40, method)
    model = pcrobust.psft(backbone, 40, **{"selection": common.trained(selector), "remove_strays": False, **options})
    for part in model.backbone.modules():
        if train_norms and isinstance(part, torch.nn.LayerNorm):
            part.requires_grad_(True)
    if growing:
        model.__class__ = GrowingPrompts
    return model


def errors(models, data, limit=None):
    report = pcrobust.evaluate(models, data, severities="mixed", limit=limit, batch_size=500, progress=False)
    return {model: {name: round(report.error(model, name), 4) for name in report.conditions} for model in models}


def run(name, args):
    options = dict(RUNS[name])
    augment = options.pop("augment", pcrobust.scale_and_shift)
    torch.manual_seed(0)
    model, (points, labels) = (
        build(pretrained(args.data, args.full_size), **options),
        common.modelnet(args.data, "train"),
    )
    held_out, test = common.modelnet(args.data, "held-out"), common.modelnet(args.data, "test")

    def track(record):
        if name in ("full", "spf") and not args.full_size:
            record.update(errors({name: model}, held_out, 250)[name])

    history = pcrobust.fit(
        model,
        (points.to(common.DEVICE), labels),
        epochs=args.epochs,
        batch_size=128,
        lr=5e-4 if args.full_size and name.startswith("full") else 2e-3 if name.startswith("full") else 5e-3,
        warmup_epochs=1,
        label_smoothing=0.1,
        augment=augment,
        mixed_precision=args.full_size,
        callback=track,
        checkpoint=None if args.full_size else common.CACHE / f"{name}.pt",
        seed=0,
    )
    models = {name: model}
    if name == "full":
        models["full+sor"] = pcrobust.defend(model, "sor")
    if "selector" in options and "wolfmix" not in name:
        models[f"{options['selector']} alone"] = pcrobust.defend(model.selector, pcrobust.stray_select)
    if "wolfmix" in name:
        models[f"{name}+defend"] = pcrobust.defend(model)
    result = {
        "epochs": args.epochs,
        "trainable": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "held_out": errors({name: model}, held_out),
        "test": errors(models, test),
        "history": history,
    }
    if name in ("spf", "f", "f,beta=1", "f,beta=1.5") and not args.full_size:
        result["alphas"] = {}
        for model.filter.alpha in ALPHAS:
            result["alphas"][model.filter.alpha] = errors({name: model}, held_out, 500)[name]
    common.save_result(f"{'finetuning-full-size' if args.full_size else 'finetuning'}/{name}", result)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--full-size", action="store_true")
    args = parser.parse_args()
    for name in args.runs:
        run(name, args)
