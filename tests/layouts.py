"""Tiny generated folders in the official layouts."""

import json

import h5py
import numpy as np
import trimesh

import pcrobust

POINTS, LABELS = (part.numpy() for part in pcrobust.make_shapes(8, size=1100, seed=0))


def hdf5(path, points=POINTS, labels=LABELS[:, None], **extras):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=points, compression="gzip")
        file.update({"label": labels.astype(np.uint8), **extras})


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else np.savetxt(path, content[0], delimiter=content[1])


def modelnet_hdf5(folder):
    for split in ("train", "test"):
        for part in (0, 1):
            hdf5(folder / f"ply_data_{split}{part}.h5", POINTS[4 * part :][:4], LABELS[4 * part :][:4, None])
        text(folder / f"{split}_files.txt", "".join(f"data/release/ply_data_{split}{part}.h5\n" for part in (0, 1)))


def modelnet_text(folder):
    names = [f"{name}_x_0001" for name in pcrobust.SHAPE_CLASSES]
    text(folder / "modelnet40_shape_names.txt", "\n".join(name[:-5] for name in names))
    text(folder / "modelnet40_test.txt", "\n".join(names))
    for name, cloud in zip(names, POINTS):
        text(folder / name[:-5] / f"{name}.txt", (np.hstack([cloud, cloud]), ","))


def modelnet_meshes(folder):
    for label in (3, 0, 7, 5, 1, 2, 6, 4):
        off = trimesh.creation.box([1, 2, 30 + label]).export(file_type="off")
        text(folder / f"c{label}" / "test" / f"c{label}_0001.off", off.replace("OFF\n", "OFF"))


def scanobjectnn(folder):
    for split in ("training", "test"):
        hdf5(folder / "h5_files" / "main_split" / f"{split}_objectdataset_augmentedrot_scale75.h5", labels=LABELS)
    hdf5(folder / "h5_files" / "main_split" / "test_objectdataset.h5", POINTS[:2], LABELS[:2])


def shapenetpart_hdf5(folder):
    for split in ("train", "test"):
        hdf5(folder / "hdf5_data" / f"ply_data_{split}0.h5", pid=np.zeros((8, 1100)))


def shapenetpart_text(folder):
    text(folder / "synsetoffset2category.txt", "".join(f"Name{label}\t0{label}\n" for label in LABELS))
    entries = [f"shape_data/0{label}/id" for label in LABELS]
    text(folder / "train_test_split" / "shuffled_test_file_list.json", json.dumps(entries))
    for label, cloud in zip(LABELS, POINTS):
        text(folder / f"0{label}" / "id.txt", (np.hstack([cloud, cloud, cloud[:, :1]]), " "))


def class_folders(folder):
    for label, suffix in zip(LABELS[::-1], ["ply", "pcd", "npy", "csv", "XYZ", "laz", "npz", "pts"]):
        pcrobust.write_points(folder / f"class {label}" / f"scan.{suffix}", POINTS[label].astype(float) * 50 + 5e5)
    text(folder / "a figure" / "plot.png", "no scan")
    text(folder / "class 1" / "notes.txt", "scanned twice")
    text(folder / ".ipynb_checkpoints" / "junk.txt", "junk")


def modelnet_c(folder):
    hdf5(folder / "clean.h5", POINTS[:, :128])
    for name in pcrobust.SUITES["modelnet-c"]:
        for level in range(5):
            hdf5(
                folder / f"{name}_{level}.h5", pcrobust.corrupt(POINTS[:, :128].astype(float), name, level + 1, seed=0)
            )


def modelnet40_c(folder):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "label.npy", LABELS[:, None])
    np.save(folder / "data_original.npy", POINTS[:, :128])
    for name in pcrobust.SUITES["modelnet40-c"]:
        for severity in range(1, 6):
            np.save(folder / f"data_{name}_{severity}.npy", pcrobust.corrupt(POINTS[:, :128], name, severity, seed=0))
