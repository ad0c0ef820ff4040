import tracemalloc

import layouts
import numpy as np
import pytest
import torch

import pcrobust

LAYOUTS = "modelnet_hdf5 modelnet_text modelnet_meshes scanobjectnn shapenetpart_hdf5 shapenetpart_text class_folders"


def model(points):
    return points.amax(1).repeat(1, 3)


@pytest.mark.parametrize("layout", LAYOUTS.split())
def test_layouts(layout, tmp_path):
    getattr(layouts, layout)(tmp_path)
    dataset = pcrobust.load_dataset(tmp_path)
    assert [label for _, label in dataset] == dataset.labels.tolist() == list(range(8)) and len(dataset.classes) >= 8
    for index, (cloud, _) in enumerate(dataset):
        assert cloud.shape == (1024, 3) and cloud.dtype == torch.float32
        if layout == "modelnet_meshes":
            assert cloud.std(0).argmax() == 1  # Z up became Y up
        else:
            assert pcrobust.knn(torch.from_numpy(layouts.POINTS[index]), 1, queries=cloud).distances.max() < 0.08


def test_a_few_of_modelnets_classes_keep_their_numbers(tmp_path):
    for name in ("chair", "Table"):
        pcrobust.write_points(tmp_path / name / "scan.npy", layouts.POINTS[0])
    report = pcrobust.evaluate(lambda points: torch.eye(40)[[8] * len(points)], tmp_path, [], progress=False)
    assert report.accuracy("model") == 0.5
    assert "2 classes and the model 9" in str(pcrobust.evaluate(model, tmp_path, [], progress=False))


def test_meshes_are_ray_cast(tmp_path):
    layouts.modelnet_meshes(tmp_path)
    assert "ray casting" in str(pcrobust.evaluate(model, tmp_path, "lidar", severities=[1], limit=2, progress=False))


@pytest.mark.parametrize("suite", ["modelnet-c", "scanobjectnn-c", "modelnet40-c"])
def test_official_folders(suite, tmp_path):
    (layouts.modelnet40_c if suite == "modelnet40-c" else layouts.modelnet_c)(tmp_path / suite)
    official = pcrobust.evaluate(model, tmp_path / suite, progress=False)
    points = layouts.POINTS[:, :128].astype("f" if suite == "modelnet40-c" else "d")
    generated = pcrobust.evaluate(model, (points, layouts.LABELS), suite, progress=False)
    assert official.errors == generated.errors and f"{suite}, official files" in str(official)
    assert generated.published is None and "baseline: model" in str(generated)
    assert (official.published or {}).get("clean") == {"modelnet-c": 0.926, "scanobjectnn-c": 0.858}.get(suite)


@pytest.mark.parametrize("damage", ["missing", "truncated", "html"])
@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("modelnet_hdf5", "ply_data_test1.h5"),
        ("modelnet_c", "rotate_4.h5"),
        ("modelnet40_c", "data_shear_2.npy"),
        ("shapenetpart_text", "train_test_split/shuffled_test_file_list.json"),
    ],
)
def test_a_broken_download_is_named_with_its_source(layout, file, damage, tmp_path):
    getattr(layouts, layout)(tmp_path)
    path = tmp_path / file
    content = path.read_bytes()
    path.unlink() if damage == "missing" else path.write_bytes(content[:-100] if damage == "truncated" else b"<html>")
    with pytest.raises((ValueError, FileNotFoundError), match=f"{path.name}.*https://"):
        pcrobust.evaluate(model, tmp_path, progress=False)


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="ply_data_test0.h5.*https://"):
        pcrobust.load_dataset(tmp_path)


def test_evaluation_streams(tmp_path):
    import h5py

    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.update(data=np.random.default_rng(0).random((4000, 1024, 3), np.float32), label=np.zeros(4000))
    pcrobust.evaluate(model, tmp_path, {}, limit=2, progress=False)
    tracemalloc.start()
    clouds = pcrobust.evaluate(model, tmp_path, {}, progress=False).clouds
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clouds == 4000 and peak < (tmp_path / "big.h5").stat().st_size / 4


@pytest.mark.parametrize(
    ("folder", "split", "count", "shape"),
    [
        ("modelnet40_1024", "train", 9843, (1024, 3)),
        ("modelnet40_1024", "test", 2468, (1024, 3)),
        ("modelnet40_normal_resampled", "test", 3, (1024, 3)),
        ("bimnet10", "test", 51, (2048, 3)),
    ],
)
def test_real_data(data, folder, split, count, shape):
    dataset = pcrobust.load_dataset(data / folder, split)
    assert len(dataset) == count and dataset[-1][0].shape == shape
    assert dataset[-1][0].norm(dim=1).max() == pytest.approx(1, abs=0.01)
