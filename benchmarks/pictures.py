"""The manual's pictures."""

import common
import matplotlib.pyplot as plt
import numpy as np

import pcrobust
from pcrobust import SHAPE_CLASSES as CLASSES

DOCS = common.HERE.parent / "docs"


def before_and_after():
    """For each corruption, the first generated shape that the demo's model gets wrong and the defense gets right."""
    model, (points, labels) = pcrobust.demo_model(), pcrobust.make_shapes(240, seed=5)
    figure, axes = plt.subplots(2, 4, figsize=(10, 5), subplot_kw={"projection": "3d"}, layout="constrained")
    for (before, after), name in zip(axes.T, ("single_view", "floor", "add_local", "rotate")):
        clouds = pcrobust.corrupt(points, name, 5, seed=1)
        plain, robust = model(clouds).argmax(1), pcrobust.defend(model)
        wrong = (plain != labels).nonzero()[:, 0].tolist()
        index = next(row for row in wrong if robust(clouds[row]).argmax() == labels[row])
        found = robust.explain(clouds[index])
        pcrobust.plot_selection(
            clouds[index], found.keep & ~found.foreign, ax=before, title=f"{name}\nplain: {CLASSES[plain[index]]}"
        )
        before.get_legend().remove()
        weightiest = max(found.views, key=lambda view: view.weight)
        pcrobust.plot_cloud(weightiest.points, ax=after, title=f"defended: {CLASSES[found.prediction]}")
    figure.savefig(DOCS / "before_after.png", dpi=90)


def robustness_over_epochs():
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained", sharey=True)
    for run, label in (("full", "full fine-tuning"), ("spf", "PSFT, the paper's inference")):
        history = common.load_result(f"finetuning/{run}")["history"]
        for ax, kinds, title in zip(axes, (["clean"], pcrobust.SUITES["modelnet-c"]), ("clean", "corrupted")):
            errors = [100 * np.mean([record[kind] for kind in kinds]) for record in history]
            ax.plot([record["epoch"] for record in history], errors, marker="o", label=label)
            ax.set(title=title, xlabel="epoch")
    axes[0].set(ylabel="error (%)", ylim=0)
    axes[0].legend(frameon=False)
    figure.savefig(DOCS / "psft_epochs.png", dpi=90)


if __name__ == "__main__":
    before_and_after()
    robustness_over_epochs()
