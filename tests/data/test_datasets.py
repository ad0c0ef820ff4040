import tracemalloc

import h5py
import layouts
import numpy as np
import pytest
import torch

import pcrobust

LAYOUTS = "modelnet_hdf5 modelnet_text modelnet_meshes scanobjectnn shapenetpart_hdf5 shapenetpart_text class_folders"


def model(points):
    return points.amax(1).repeat(1, 3)


@pytest.mark.parametrize("layout", LAYOUTS.split())
@pytest.mark.filterwarnings("ignore:.*notes.txt")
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


def scans(folder, *homes):
    for home in homes:
        pcrobust.write_points(folder / home / "scan.npy", layouts.POINTS[0])


def test_files_that_hold_no_cloud_are_left_out_with_a_note(tmp_path):
    scans(tmp_path, "chair", "table")
    np.savetxt(tmp_path / "chair" / "pose.txt", np.eye(4))
    np.save(tmp_path / "table" / "the_intrinsics.npy", np.eye(3))
    layouts.text(tmp_path / "results" / "scores.csv", "loss,top1,top5\n" + "".join(f"{i},2,3\n" for i in range(900)))
    with pytest.warns(UserWarning, match="pose.txt.*scores.csv.*intrinsics.npy"):
        dataset = pcrobust.load_dataset(tmp_path)
    assert dataset.classes == ["chair", "table"] and dataset.labels.tolist() == [0, 1]


@pytest.mark.parametrize("others", [("a/train", "a/test"), ("train/a", "test/a")])
def test_a_class_without_splits_is_refused(others, tmp_path):
    scans(tmp_path, *others, "lamp")
    with pytest.raises(ValueError, match="lamp is not divided"):
        pcrobust.load_dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["ply", "pcd", "csv", "e57", "npy"])
def test_normals_are_found_behind_colours(suffix, tmp_path):
    xyz, names = layouts.POINTS[0], ["x", "y", "z", "r", "g", "b", "normal_x", "normal_y", "normal_z"]
    cloud = np.hstack([xyz, np.full_like(xyz, 200), np.tile([0, -1, 0], (len(xyz), 1))])
    pcrobust.write_points(tmp_path / "a" / f"scan.{suffix}", cloud, names=names)
    pcrobust.write_points(tmp_path / "b" / f"scan.{suffix}", cloud[:, :6], names=names[:6])
    dataset = pcrobust.load_dataset(tmp_path, normals=True)
    assert dataset[0][0][:, 3:].unique(dim=0).tolist() == [[0, -1, 0]]
    with pytest.raises(ValueError, match="no normals"):
        dataset[1]


def test_survey_coordinates_in_hdf5_keep_their_detail(tmp_path):
    surveyed = layouts.POINTS.astype(float) + [5e5, 5e6, 0]
    layouts.hdf5(tmp_path / "far.h5", surveyed), layouts.hdf5(tmp_path / "near.h5", layouts.POINTS.astype(float))
    assert np.array_equal(pcrobust.load_dataset(tmp_path / "far.h5")[3][0], surveyed[3])
    assert pcrobust.load_dataset(tmp_path / "near.h5")[3][0].dtype == torch.float32


def test_an_hdf5_header_past_the_limit(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("data", (1, 3 * 10**9, 3), "f4", chunks=(1, 64, 3))
        file["label"] = [0]
    with pytest.raises(ValueError, match="limit"):
        pcrobust.load_dataset(tmp_path / "huge.h5")


@pytest.mark.parametrize(("count", "name"), [(15, "scanobjectnn-c"), (16, "shapenet-c"), (40, "modelnet-c")])
def test_official_suites_are_told_apart_by_their_classes(count, name, tmp_path):
    layouts.hdf5(tmp_path / "data" / "clean.h5", np.zeros((count, 8, 3)), np.arange(count))
    dataset = pcrobust.load_dataset(tmp_path / "data")
    assert (dataset.name, len(dataset.classes)) == (name, count)


def test_only_a_whole_suite_is_divided_by_the_published_baseline(tmp_path):
    layouts.modelnet_c(tmp_path / "c")
    reports = [pcrobust.evaluate(model, tmp_path / "c", limit=limit, progress=False) for limit in (4, 8)]
    assert [report.baseline for report in reports] == ["model", "the published DGCNN"]


def test_a_variant_that_the_folder_does_not_hold(tmp_path):
    layouts.scanobjectnn(tmp_path / "scan"), layouts.modelnet_hdf5(tmp_path / "modelnet")
    with pytest.raises(ValueError, match="main_split_nobg"):
        pcrobust.load_dataset(tmp_path / "scan" / "h5_files" / "main_split", variant="OBJ_ONLY")
    with pytest.raises(ValueError, match="no variant"):
        pcrobust.load_dataset(tmp_path / "modelnet", variant="modelnet10")


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="ply_data_test0.h5.*https://"):
        pcrobust.load_dataset(tmp_path)


def test_evaluation_streams(tmp_path):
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
