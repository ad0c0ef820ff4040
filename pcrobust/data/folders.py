"""Data sets with one file for each object."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcrobust._core.storage import reading
from pcrobust.data.dataset import CloudDataset
from pcrobust.data.files import FORMATS, read_file
from pcrobust.data.formats import table
from pcrobust.data.formats.lines import decode
from pcrobust.data.formats.meshes import Mesh
from pcrobust.data.releases import advice
from pcrobust.data.scan import XYZ, Scan, find_normals
from pcrobust.geometry.preparation import Direction, prepare, up_rotation
from pcrobust.geometry.sampling import resize
from pcrobust.geometry.transforms import are_normals, to_unit_sphere, transform

_CONTAINERS = (".txt", ".csv", ".tsv", ".npy", ".npz", ".bin")  # which may hold anything
_FEWEST_POINTS, _SMALL_BYTES = 10, 2048  # poses, intrinsics and the corners of boxes have fewer
_NOTES = re.compile(r"readme|notes?|meta(data)?|labels?|licen[cs]e|info|index", re.IGNORECASE)
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_NAMES = {name for names in _SPLITS.values() for name in names}


@dataclass
class Listing:
    files: list[Path]
    labels: list[int]
    classes: list[str]
    up: str = "y"
    release: str | None = None  # of a text release, whose files hold points that are already shuffled or spread


def read_lines(path: Path, source: str) -> list[str]:
    with reading(path, "a list", advice(source)):
        return [line.strip() for line in decode(path.read_bytes())[0].splitlines() if line.strip()]


def check_present(files: Sequence[Path], source: str) -> None:
    if missing := [file for file in files if not file.is_file() or not file.stat().st_size]:
        raise FileNotFoundError(
            f"{missing[0]} is missing or empty ({len(missing)} of {len(files)} files are). {advice(source)}"
        )


def modelnet_text(folder: Path, split: str, variant: str | None) -> Listing | None:
    names = [variant.lower()] if variant else ["modelnet40", "modelnet10"]
    prefix = next((name for name in names if any(folder.glob(f"{name}_*.txt"))), None)
    if prefix is None:
        return None
    classes = read_lines(folder / f"{prefix}_shape_names.txt", "modelnet40-text")
    ids = read_lines(folder / f"{prefix}_{split}.txt", "modelnet40-text")
    kinds = [name.rpartition("_")[0] for name in ids]
    files = [folder / kind / f"{name}.txt" for kind, name in zip(kinds, ids)]
    check_present(files, "modelnet40-text")
    return Listing(files, [classes.index(kind) for kind in kinds], classes, release="modelnet40-text")


def shapenetpart_text(folder: Path, split: str, variant: str | None) -> Listing | None:
    if not (folder / "synsetoffset2category.txt").exists() and not (folder / "train_test_split").is_dir():
        return None
    rows = [line.split() for line in read_lines(folder / "synsetoffset2category.txt", "shapenetpart-text")]
    index = folder / "train_test_split" / f"shuffled_{split}_file_list.json"
    with reading(index, "a list", advice("shapenetpart-text")):
        ids = sorted(entry.split("/")[1:3] for entry in json.loads(index.read_bytes()))
        labels = [[synset for _, synset in rows].index(synset) for synset, _ in ids]
    files = [folder / synset / f"{name}.txt" for synset, name in ids]
    check_present(files, "shapenetpart-text")
    return Listing(files, labels, [name.lower() for name, _ in rows], release="shapenetpart-text")


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _split_of(folder: Path, split: str) -> list[Path] | None:
    """The folder of one split, or `None` if `folder` is not divided into splits."""
    parts = [part for part in _subfolders(folder) if part.name.lower() in _SPLIT_NAMES]
    return [part for part in parts if part.name.lower() in _SPLITS[split]] if parts else None


def _files_in(folder: Path) -> list[Path]:
    files = [path for path in visible(folder) if path.suffix.lower() in FORMATS and path.is_file()]
    return [*files, *(file for part in _subfolders(folder) for file in _files_in(part))]


def _read_cloud(path: Path) -> Scan | Mesh:
    found = read_file(path)
    if isinstance(found, Scan) and path.suffix.lower() in _CONTAINERS:
        xyz = found.points(XYZ)
        is_few = all(len(np.unique(part, axis=0)) < _FEWEST_POINTS for part in (xyz[:100], xyz))
        if is_few or (isinstance(found, table.Table) and found.guessed):
            raise ValueError(f"{path} holds a matrix or a table of other things than points; move it elsewhere")
    return found


def _strangers(homes: dict[Path, list[Path]]) -> set[Path]:
    """The files that hold no cloud. Only the odd ones are opened now, and any other is refused when it is read."""
    suffixes = Counter(file.suffix.lower() for files in homes.values() for file in files)
    usual, strangers = max(suffixes, key=suffixes.__getitem__, default=""), set()
    for files in homes.values():
        has_cloud = False
        for file in files:
            is_odd = not has_cloud or file.suffix.lower() != usual or file.stat().st_size < _SMALL_BYTES
            try:
                if file.suffix.lower() in _CONTAINERS and (is_odd or _NOTES.fullmatch(file.stem)):
                    _read_cloud(file)
                has_cloud = True
            except ValueError:
                strangers.add(file)
    return strangers


def class_folders(folder: Path, split: str, variant: str | None) -> Listing | None:
    """`class/file`, `class/split/file` or `split/class/file`. Classes are numbered in alphabetical order."""
    roots = _split_of(folder, split)
    nested = [_subfolders(part) if part.name.lower() in _SPLIT_NAMES else [part] for part in _subfolders(folder)]
    homes = {home: _files_in(home) for parts in nested for home in parts}
    if strangers := _strangers(homes):
        names = ", ".join(str(path.relative_to(folder)) for path in sorted(strangers)[:5])
        warnings.warn(f"{folder}: left out {len(strangers)} files that hold no cloud: {names}", stacklevel=3)
    homes = {home: [file for file in files if file not in strangers] for home, files in homes.items()}
    # An empty folder may be holding its class's number. One with only figures or notes in it is no class.
    homes = {home: files for home, files in homes.items() if files or not any(map(Path.is_file, visible(home)))}
    homes = {home: files for home, files in homes.items() if files or roots is None or home.parent != folder}
    undivided = [
        home for home, files in homes.items() if files and home.parent == folder and _split_of(home, split) is None
    ]
    divided = roots is not None or any(_split_of(home, split) is not None for home in homes)
    if divided and undivided:
        raise ValueError(f"{undivided[0]} is not divided into train and test as the others are; divide or remove it")
    classes = sorted({home.name for home in homes}, key=lambda name: (name.lower(), name))
    files: list[Path] = []
    labels: list[int] = []
    for home, found in homes.items():
        parts = roots if roots is not None else _split_of(home, split)
        files += [file for file in found if parts is None or any(map(file.is_relative_to, parts))]
        labels += [classes.index(home.name)] * (len(files) - len(labels))
    if not files:
        return None
    if not divided or not all(f.suffix == ".off" and f.name.startswith(f.parent.parent.name + "_") for f in files):
        return Listing(files, labels, classes)
    if empty := [name for label, name in enumerate(classes) if label not in labels]:
        raise FileNotFoundError(f"{folder / empty[0] / split} holds no meshes. {advice('modelnet40-meshes')}")
    return Listing(files, labels, classes, up="z")  # ModelNet's own meshes


class FileClouds(CloudDataset):
    """Each file as a cloud of `size` points, Y up, in the unit sphere."""

    def __init__(self, listing: Listing, size: int, up: Direction | None, normals: bool) -> None:
        self.files, self.labels, self.classes = listing.files, torch.tensor(listing.labels), listing.classes
        self.size, self.up, self.normals = size, listing.up if up is None else up, normals
        self._release, self._turn = listing.release, up_rotation(self.up)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        path = self.files[index]
        if self.gives_parts and self._release != "shapenetpart-text":
            raise ValueError(f"{path} has no labels for its points; pass a Dataset of (points, class, parts)")
        if isinstance(found := _read_cloud(path), Mesh):
            cloud = torch.from_numpy(self._sample(found, path)[1][:, : 6 if self.normals else 3]).float()
        else:
            names = [
                *XYZ,
                *(_normal_names(found, path) if self.normals else ()),
                *list(found.fields)[-1:] * self.gives_parts,
            ]
            cloud = torch.from_numpy(found.points(names))
            if self._release == "modelnet40-text":
                cloud = to_unit_sphere(transform(resize(cloud[: self.size], self.size), self._turn)).float()
            else:
                cloud = prepare(cloud, up=self.up, size=self.size)
        label = int(self.labels[index])
        return (cloud[:, :-1], label, cloud[:, -1].long()) if self.gives_parts else (cloud, label)

    @cached_property
    def has_meshes(self) -> bool:
        one_of_each_format = {path.suffix.lower(): path for path in self.files}.values()
        return all(isinstance(read_file(path), Mesh) for path in one_of_each_format)

    def mesh(self, index: int) -> Any:
        """The object's `Trimesh`, in the frame of its cloud."""
        if not isinstance(mesh := read_file(path := self.files[index]), Mesh):
            raise ValueError(f"{path} has no faces to cast rays at; keep meshes and scans in separate folders")
        return self._sample(mesh, path)[0].to_trimesh()

    def _sample(self, mesh: Mesh, path: Path) -> tuple[Mesh, np.ndarray]:
        mesh = mesh._replace(vertices=mesh.vertices @ self._turn.numpy())
        with reading(path, "a mesh"):
            xyz, normals = mesh.sample(self.size, seed=0)
        centre = xyz.mean(0)
        radius = np.linalg.norm(xyz - centre, axis=1).max() or 1
        return mesh._replace(vertices=(mesh.vertices - centre) / radius), np.hstack([(xyz - centre) / radius, normals])


def _normal_names(scan: Scan, path: Path) -> list[str]:
    """By name or, where the file has no names for them, by their unit length."""
    names = list(scan.fields)
    triples = (names[start : start + 3] for start in range(3, len(names) - 2))
    found = find_normals(names) or next(
        (own for own in triples if are_normals(torch.from_numpy(scan.points(own)))), None
    )
    if found is None:
        raise ValueError(f"{path} holds no normals among {names}; load the data without normals=True")
    return found
