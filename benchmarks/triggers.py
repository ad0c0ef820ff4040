"""Universal triggers: crafted on training clouds, and scored on test clouds with and without each defense.

Triggers are kept in triggers/, and a result that exists is not computed again; delete either to renew it.
"""

import common
import torch

import pcrobust

MODELS = ("pointnet", "pointnet2", "dgcnn", "pointconv")
DECIDING = {
    "scattered-apgd": {"optimizer": "apgd", "shape": "scattered"},
    "scattered-cw": {"optimizer": "cw", "shape": "scattered"},
    **{shape: {"optimizer": "cw", "shape": shape} for shape in ("cluster", "clusters", "stick", "central")},
}
FURTHER = {
    "scattered-fgsm": {"optimizer": "fgsm", "shape": "scattered"},
    "scattered-pgd": {"optimizer": "pgd", "shape": "scattered"},
    "sphere": {"optimizer": "cw", "shape": "sphere"},
    "wide-central": {"optimizer": "cw", "shape": "central", "radius": 0.2},
    "shift": {"optimizer": "pgd", "shape": "shift"},
    **{
        f"{shape}-{percent}pc": {"optimizer": "cw", "shape": shape, "budget": round(10.24 * percent)}
        for shape in ("scattered", "clusters")
        for percent in (2, 5)
    },
    "scattered-adaptive": {"optimizer": "cw", "shape": "scattered", "steps": 100},
}
STEPS = {("pointnet2", "scattered-cw"): 600}  # where the default leaves more than a tenth of the clouds right
ABLATIONS = {
    "paper": {**pcrobust.PAPER_PURIFICATION, "decision": "threshold"},
    "no geometry": {"geometry": False},
    "attention alone": {"ranking": "attention"},
    "random suspects": {"ranking": "random"},
    "ball": {"segments": "ball"},
    "voxel": {"segments": "voxel"},
    "8 centres": {"centres": 8},
    "64 centres": {"centres": 64},
}


def trusted(data):
    return common.modelnet(data, "held-out", 48)[0]


def trigger(name, attack, data):
    path = common.HERE / "triggers" / f"{name}-{attack}.safetensors"
    if not path.exists():
        model = common.trained(name)
        victim = pcrobust.defend(model, "purify", clean=trusted(data)) if attack.endswith("adaptive") else model
        options = {"steps": STEPS.get((name, attack), 200), **(DECIDING | FURTHER)[attack]}
        pcrobust.universal_attack(victim, common.modelnet(data, "train", 1000), seed=0, **options).save(path)
    return pcrobust.Trigger.load(path)


def peers(model, multistep):
    """PointCVaR may delete 10% of the 1,126 points, which covers the 102 that are added."""
    if multistep:  # 61 passes a cloud, so it is run and kept apart
        return {"cvar-multistep": pcrobust.defend(model, "cvar", drop=0.1, steps=10, copies=3)}
    defenses = {name: pcrobust.defend(model, name) for name in ("sor", "srs", "refocus")}
    return defenses | {"cvar": pcrobust.defend(model, "cvar", drop=0.1)}


def score(name, part, args):
    if (common.RESULTS / "triggers" / f"{name}-{part}.json").exists():
        return
    model, clean, count = common.Counted(common.trained(name)), trusted(args.data), args.clouds
    if part == "backdoor":
        suite = {"backdoor": pcrobust.sphere_trigger()}
    elif part == "transfer":
        suite = {f"from {source}": trigger(source, "scattered-apgd", args.data) for source in MODELS}
    elif part == "ablations":
        suite = {attack: trigger(name, attack, args.data) for attack in ("scattered-cw", "stick", "central")}
    elif part == "clean":
        suite, count = {}, None
    else:
        suite = {attack: trigger(name, attack, args.data) for attack in (FURTHER if part == "further" else DECIDING)}
    if part in ("peers", "multistep"):
        defenses = peers(model, part == "multistep")
    elif part == "ablations":
        defenses = {key: pcrobust.defend(model, "purify", clean=clean, **value) for key, value in ABLATIONS.items()}
    elif part == "auto":
        defenses = {"auto": pcrobust.defend(model)}
    else:
        defenses = {"purify": pcrobust.defend(model, "purify", clean=clean)}
    test = common.modelnet(args.data, "test", count)
    report = common.evaluate(f"triggers-{name}-{part}", {"plain": model, **defenses}, test, suite, batch_size=150)
    passes = {}
    if part == "ours":
        clouds = test[0][:100]
        passes = {
            key: model.mean_passes(defenses["purify"], f(clouds)) for key, f in {"clean": torch.clone, **suite}.items()
        }
    common.save_result(f"triggers/{name}-{part}", {"passes": passes}, report)


JOBS = [
    *(f"{name}:{part}" for part in ("peers", "multistep", "ours", "auto", "clean", "transfer") for name in MODELS),
    *("pointnet:further", "pointnet:ablations", "pointnet-pba:backdoor", "pointnet-cba:backdoor"),
]

if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="model:part, or model:attack to craft one trigger")
    parser.add_argument("--clouds", type=int, default=300)
    args = parser.parse_args()
    for name, part in (job.split(":") for job in args.jobs):
        trigger(name, part, args.data) if part in DECIDING | FURTHER else score(name, part, args)
