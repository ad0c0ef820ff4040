"""Part segmentation."""

import layouts
import numpy as np
import pytest
import torch
from torch.nn import functional

import pcrobust

POINTS = torch.from_numpy(layouts.POINTS[:, :256])
CLASSES = torch.arange(8) % 2
PARTS = (POINTS[..., 0] > 0) + 4 * CLASSES[:, None]  # two of the four parts of an airplane, or the two of a bag


def segmenter(points, category, width=50):
    """Channels-first, with ShapeNetPart's sixteen classes one-hot."""
    parts = (points[:, 0] > 0.1) + 4 * category.view(len(points), 16).argmax(1, keepdim=True)
    return functional.one_hot(parts, width).float().log_softmax(-1), points.amax(2)


def naive_miou(predictions, truths, parts):
    def iou(prediction, truth, part):
        either = ((prediction == part) | (truth == part)).sum()
        return ((prediction == part) & (truth == part)).sum() / either if either else 1

    return np.mean([np.mean([iou(*pair, part) for part in own]) for *pair, own in zip(predictions, truths, parts)])


@pytest.mark.parametrize(("width", "parts"), [(50, [range(4), range(4, 6)]), (6, [range(2), range(4, 6)])])
def test_miou_against_a_plain_loop(width, parts, tmp_path):
    report = pcrobust.evaluate(
        lambda points, category: segmenter(points, category, width),
        (POINTS, CLASSES, PARTS),
        "rotate",
        severities=[5],
        progress=False,
    )
    for name, points in (("clean", POINTS), ("rotate", pcrobust.corrupt(POINTS, "rotate", 5, seed=0))):
        predictions = segmenter(points.mT, functional.one_hot(CLASSES, 16))[0].argmax(2)
        assert report.accuracy("model", name) == pytest.approx(naive_miou(predictions, PARTS, parts * 4), abs=1e-4)
    report.save(tmp_path / "report.json")
    assert "rotate mIoU" in str(pcrobust.Report.load(tmp_path / "report.json"))


@pytest.mark.parametrize("name", [*pcrobust.CORRUPTIONS, "shuffled and cut"])
def test_labels_follow_their_points(name):
    def colour_reader(points):
        return functional.one_hot(points[..., 3].long(), 6).float()

    coloured, suite = (
        torch.cat([POINTS, PARTS[..., None]], -1),
        {name: name if name.isidentifier() else lambda p: p.flip(1)[:, :99]},
    )
    report = pcrobust.evaluate(
        colour_reader, (coloured, PARTS), suite, severities=[3], progress=False, channels_first=False
    )
    assert report.error("model") == 0


@pytest.mark.parametrize("layout", ["hdf5", "text", "corrupted"])
def test_the_layouts_come_with_their_parts(layout, tmp_path):
    if layout == "text":
        layouts.shapenetpart_text(tmp_path)
        for label, cloud in enumerate(layouts.POINTS):
            np.savetxt(tmp_path / f"0{label}" / "id.txt", np.hstack([cloud, cloud, cloud[:, :1] > 0]))
    names = [f"shapenet_c/{name}_{level}.h5" for name in pcrobust.SUITES["shapenet-c"] for level in range(5)]
    for name in {"hdf5": ["ply_data_test0.h5"], "corrupted": ["shapenet_c/clean.h5", *names]}.get(layout, []):
        points = layouts.POINTS[:, : 300 if "dropout" in name else 400]
        layouts.hdf5(tmp_path / name, points, pid=points[..., 0] > 0)
    cloud, label, parts = pcrobust.load_dataset(tmp_path, parts=True)[3]
    assert label == 3 and ((cloud[:, 0] > 0) == parts).float().mean() > 0.95
    report = pcrobust.evaluate(
        lambda points: points[..., 0] * 1, tmp_path, "dropout_global", severities=[1], progress=False
    )
    assert report.accuracy("model", "dropout_global") > 0.95 and ("official" in str(report)) == (layout == "corrupted")


def test_data_without_parts_is_named():
    with pytest.raises(ValueError, match="a label for each"):
        pcrobust.evaluate(lambda points: points * 1, (POINTS, CLASSES))
