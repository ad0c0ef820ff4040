"""`defend(model)` beside every peer, on generated corruptions of the test clouds, with severities mixed."""

import common

import pcrobust


def defenses(model, name, suite):
    """Every peer has its authors' defaults. PointCVaR's 8% covers the global outliers."""
    named = {method: pcrobust.defend(model, method) for method in ("sor", "srs", "refocus", "cvar")}
    if (name, suite) == ("pointnet", "modelnet-c"):
        named["cvar-25"] = pcrobust.defend(model, "cvar", drop=0.25)  # enough for most local clutter
        named["refocus-eq5"] = pcrobust.defend(model, "refocus", keep="paper")
    return {"plain": model, **named, "auto": pcrobust.defend(model)}


def run(name, suite, args):
    model, label = common.Counted(common.trained(name)), name.rpartition(":")[2]
    test, passes = common.modelnet(args.data, "test", None if suite == "clean" else args.clouds), {}
    if suite == "clean":
        models = {"plain": model, "auto": pcrobust.defend(model)}
        passes["clean"] = model.mean_passes(models["auto"], test[0][:500])
    else:
        models = defenses(model, name, suite)
        for kind in pcrobust.SUITES[suite]:
            parts = [pcrobust.corrupt(test[0][s - 1 : 50 : 5], kind, s, seed=0) for s in range(1, 6)]
            passes[kind] = model.mean_passes(models["auto"], [cloud for part in parts for cloud in part])
    report = pcrobust.evaluate(
        models,
        test,
        {} if suite == "clean" else suite,
        severities="mixed",
        batch_size=common.BATCH,
        checkpoint=common.CACHE / f"{label}-{suite}.json",
    )
    common.save_result(f"corruptions/{label}-{suite}", {"passes": passes}, report)
    print(label, report, passes, sep="\n")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument(
        "models", nargs="*", default=list(common.ARCHITECTURES), help="names, or package.module:factory"
    )
    parser.add_argument("--suites", nargs="+", default=["clean", "modelnet-c", "modelnet40-c"])
    parser.add_argument("--clouds", type=int, default=1000)
    args = parser.parse_args()
    for name in args.models:
        for suite in args.suites:
            run(name, suite, args)
