"""Meshes and PLY clouds, through trimesh."""

from pathlib import Path
from typing import Any

import numpy as np

MESH_SUFFIXES = (".off", ".obj", ".stl", ".glb", ".gltf", ".ply")


def load_geometry(path: Path) -> Any:
    """A `Trimesh` if the file has faces, with all its parts in place. Otherwise `(values, names)` of its vertices."""
    import trimesh

    # Processing would merge and reorder vertices.
    loaded: Any = trimesh.load(path, path.suffix.lower()[1:], process=False, skip_materials=True, maintain_order=True)
    parts: list[Any] = loaded.dump() if isinstance(loaded, trimesh.Scene) else [loaded]
    _check_complete(loaded.metadata.get("_ply_raw", {}))
    if surfaces := [part for part in parts if len(getattr(part, "faces", ()))]:
        vertices, faces = trimesh.util.append_faces([p.vertices for p in surfaces], [p.faces for p in surfaces])
        return trimesh.Trimesh(vertices, faces, process=False)
    if "_ply_raw" in loaded.metadata:  # trimesh's own attributes hold only some of the properties
        element = loaded.metadata["_ply_raw"]["vertex"]
        return columns({name: np.ravel(element["data"][name]) for name in element["properties"]})
    if not parts:
        raise ValueError("it holds no points")
    xyz, colours = np.vstack([p.vertices for p in parts]), [getattr(p, "colors", ()) for p in parts]
    if sum(map(len, colours)) != len(xyz):
        return xyz, ["x", "y", "z"]
    return np.hstack([xyz, np.vstack(colours)[:, :3]]), ["x", "y", "z", "red", "green", "blue"]


def _check_complete(elements: dict[str, Any]) -> None:
    for name, element in elements.items():
        data = element.get("data", ())
        found = len(next(iter(data.values()), ())) if isinstance(data, dict) else len(data)
        if found < element["length"]:
            raise ValueError(f"it is truncated, with {found} of {element['length']} {name} rows")


def columns(fields: dict[str, np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """Named columns as one array with x, y and z first, in a type that holds them all exactly."""
    fields = {name.lower() if name.lower() in ("x", "y", "z") else name: values for name, values in fields.items()}
    if not {"x", "y", "z"} <= set(fields):
        raise ValueError(f"it has no x, y and z among its fields {list(fields)}")
    names = list(dict.fromkeys(["x", "y", "z", *fields]))
    return np.stack([fields[name] for name in names], 1, dtype=np.result_type(np.float32, *fields.values())), names


def sample_surface(mesh: Any, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Exactly `count` points, uniform by area, and their normals."""
    import trimesh

    if not mesh.area > 0:
        raise ValueError("its faces have no area to sample")
    xyz, faces = trimesh.sample.sample_surface(mesh, count, seed=seed)[:2]
    return np.array(xyz), mesh.face_normals[faces]
