"""Data sets with one file for each object."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pcrobust._storage import reading
from pcrobust.meshes import MESH_SUFFIXES, load_geometry, sample_surface
from pcrobust.preparation import prepare, up_rotation
from pcrobust.readers import SUFFIXES, TEXT_SUFFIXES, read_points
from pcrobust.sampling import resize
from pcrobust.sources import advice
from pcrobust.transforms import to_unit_sphere, transform

_NOTES = re.compile(r"readme|notes?|meta(data)?|labels?|licen[cs]e|info|index", re.IGNORECASE)
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


@dataclass
class Listing:
    files: list[Path]
    labels: list[int]
    classes: list[str]
    up: str = "y"
    release: str | None = None  # of a text release, whose files hold points that are already shuffled or spread


def read_lines(path: Path, source: str) -> list[str]:
    with reading(path, "a list", advice(source)):
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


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
    parts = [part for part in _subfolders(folder) if any(part.name.lower() in names for names in _SPLITS.values())]
    return [part for part in parts if part.name.lower() in _SPLITS[split]] if parts else None


def _is_note(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES and bool(_NOTES.fullmatch(path.stem))


def _is_class(folder: Path) -> bool:
    """An empty folder may be holding its class's number. One with only figures or notes in it is no class."""
    return bool(_clouds_in(folder)) or not any(path.is_file() for path in visible(folder))


def _clouds_in(folder: Path) -> list[Path]:
    clouds = [path for path in visible(folder) if path.suffix.lower() in SUFFIXES and not _is_note(path)]
    return [*clouds, *(cloud for part in _subfolders(folder) for cloud in _clouds_in(part))]


def class_folders(folder: Path, split: str, variant: str | None) -> Listing | None:
    """`class/file`, `class/split/file` or `split/class/file`. Classes are numbered in alphabetical order."""
    roots = _split_of(folder, split)
    homes = (
        _subfolders(folder) if roots is None else [home for root in _subfolders(folder) for home in _subfolders(root)]
    )
    homes = list(filter(_is_class, homes))
    classes = sorted({home.name for home in homes}, key=lambda name: (name.lower(), name))
    files: list[Path] = []
    labels: list[int] = []
    divided = roots is not None
    for home in homes if roots is None else [home for home in homes if home.parent in roots]:
        parts = _split_of(home, split)
        divided |= parts is not None
        found = [cloud for part in ([home] if parts is None else parts) for cloud in _clouds_in(part)]
        files += found
        labels += [classes.index(home.name)] * len(found)
    if not files:
        return None
    if not divided or not all(f.suffix == ".off" and f.name.startswith(f.parent.parent.name + "_") for f in files):
        return Listing(files, labels, classes)
    if empty := [name for label, name in enumerate(classes) if label not in labels]:
        raise FileNotFoundError(f"{folder / empty[0] / split} holds no meshes. {advice('modelnet40-meshes')}")
    return Listing(files, labels, classes, up="z")  # ModelNet's own meshes


class FileClouds(Dataset[tuple[Tensor, int]]):
    """Each file as a cloud of `size` points, Y up, in the unit sphere."""

    def __init__(self, listing: Listing, size: int, up: str | None, normals: bool) -> None:
        self.files, self.labels, self.classes = listing.files, torch.tensor(listing.labels), listing.classes
        self.size, self.up, self.channels = size, up or listing.up, 6 if normals else 3
        self._release, self._turn = listing.release, up_rotation(self.up)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.files[index]
        if path.suffix.lower() in MESH_SUFFIXES and (sampled := self._sample(path)):
            cloud = torch.from_numpy(sampled[1]).float()
        else:
            cloud = torch.from_numpy(read_points(path)[:, : self.channels])
            if self._release == "modelnet40-text":
                cloud = to_unit_sphere(transform(resize(cloud[: self.size], self.size), self._turn)).float()
            else:
                cloud = prepare(cloud, up=self.up, size=self.size)
        if cloud.shape[1] != self.channels:
            raise ValueError(f"{path} holds no normals; load the data without normals=True")
        return cloud, int(self.labels[index])

    @property
    def has_meshes(self) -> bool:
        return all(path.suffix.lower() in MESH_SUFFIXES for path in self.files) and bool(self._sample(self.files[0]))

    def mesh(self, index: int) -> Any:
        """The object's mesh, in the frame of its cloud."""
        if not (sampled := self._sample(self.files[index])):
            raise ValueError(
                f"{self.files[index]} has no faces to cast rays at; keep meshes and scans in separate folders"
            )
        return sampled[0]

    def _sample(self, path: Path) -> tuple[Any, np.ndarray] | None:
        with reading(path, "a mesh"):
            if isinstance(mesh := load_geometry(path), tuple):
                return None
            mesh.vertices = mesh.vertices @ self._turn.numpy()
            xyz, normals = sample_surface(mesh, self.size, seed=0)
        centre = xyz.mean(0)
        radius = np.linalg.norm(xyz - centre, axis=1).max() or 1
        mesh.vertices = (mesh.vertices - centre) / radius
        return mesh, np.hstack([(xyz - centre) / radius, normals])[:, : self.channels]
