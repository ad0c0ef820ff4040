"""`pcrobust clean` and `write_points` lose nothing."""

import io
import resource
import signal
import struct

import laspy
import lzf
import numpy as np
import pye57
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from test_formats import FILES, FOREIGN

import pcrobust
from pcrobust.cli import main
from pcrobust.data.files import read_file, write_rows

# Each builder makes a file of some points and of two further typed fields, under a header that says `note`.
PLY_TYPES = {"u1": "uchar", "i2": "short", "u4": "uint", "f4": "float", "f8": "double"}


def records(xyz, extras):
    return np.rec.fromarrays([*xyz.T, *extras])


def text(xyz, extras, separator=" ", end="\n"):
    return "".join(separator.join(map(repr, row)) + end for row in records(xyz, extras).tolist())


def ply(path, xyz, extras, note):
    is_text, types = "ascii" in path.name, ["double"] * 3 + [PLY_TYPES[values.dtype.str[1:]] for values in extras]
    properties = "".join(f"property {kind} {name}\n" for kind, name in zip(types, "xyzab"))
    head = f"ply\nformat {'ascii' if is_text else 'binary_little_endian'} 1.0\ncomment {note}\n"
    head += f"element vertex {len(xyz)}\n{properties}element camera 1\nproperty uchar lens\nend_header\n"
    path.write_bytes(
        head.encode() + (f"{text(xyz, extras)}7\n".encode() if is_text else records(xyz, extras).tobytes() + b"7")
    )


def pcd(path, xyz, extras, note, height=1):
    rows, encoding = records(xyz, extras), path.stem
    types = [rows.dtype[column] for column in range(5)]
    head = f"# {note}\nFIELDS x y z a b\nSIZE {' '.join(str(kind.itemsize) for kind in types)}\n"
    head += f"TYPE {' '.join(kind.kind.upper() for kind in types)}\nWIDTH {len(xyz) // height}\nHEIGHT {height}\n"
    head += f"VIEWPOINT 5 6 7 0 1 0 0\nPOINTS {len(xyz)}\nDATA {encoding}\n"
    columns = b"".join(rows[name].tobytes() for name in rows.dtype.names)
    small = lzf.compress(columns, 2 * len(columns) + 16)
    bodies = {"ascii": text(xyz, extras).encode(), "binary": rows.tobytes()}
    path.write_bytes(head.encode() + bodies.get(encoding, struct.pack("<II", len(small), len(columns)) + small))


def las(path, xyz, extras, note):
    cloud = laspy.create(point_format=7, file_version="1.4")
    cloud.header.scales, cloud.header.system_identifier = [1e-4] * 3, "a scanner"
    cloud.add_extra_dims([laspy.ExtraBytesParams(name, own.dtype) for name, own in zip(("Echo width", "b"), extras)])
    cloud.vlrs.append(laspy.VLR("mine", 1, record_data=note.encode()))
    cloud.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 2, record_data=note.encode())])
    cloud.x, cloud.y, cloud.z = xyz.T
    cloud["Echo width"], cloud["b"] = extras
    cloud.write(path)


def e57(path, xyz, extras, note):
    with pye57.E57(str(path), "w") as file:
        columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ", "intensity"), [*xyz.T, extras[0].astype("f")]))
        file.write_scan_raw(columns, name=note, translation=np.array([5e5, 5e6, 0]))


def npz(path, xyz, extras, note):
    points = xyz.T if "first" in path.name else xyz[None]
    np.savez_compressed(path, points=points, a=extras[0], b=extras[1][None], note=note, config=np.array({"k": 1}))


def table(path, xyz, extras, note):
    rows = text(xyz, extras, ";", f";a {note}\r\n").replace(".", ",")
    path.write_bytes(
        f"Höhen\r\nx;y;z;a;b;name\r\n{rows};;;;;\r\n".encode("cp1252" if "excel" in path.name else "utf-16")
    )


BUILDERS = {
    **dict.fromkeys(["ascii.ply", "binary.ply"], ply),
    **dict.fromkeys(["ascii.pcd", "binary.pcd", "binary_compressed.pcd"], pcd),
    **dict.fromkeys(["a.las", "a.laz"], las),
    **dict.fromkeys(["first.npz", "batch.npz"], npz),
    **dict.fromkeys(["excel.csv", "unicode.txt"], table),
    "a.e57": e57,
    "a.npy": lambda path, xyz, extras, note: np.save(path, np.rec.fromarrays([*xyz.T, *extras], names=list("xyzab"))),
    "a.bin": lambda path, xyz, extras, note: np.column_stack([xyz, extras[0]]).astype("f").tofile(path),
    "a.pcd.bin": lambda path, xyz, extras, note: np.column_stack([xyz, *extras]).astype("f").tofile(path),
    "a.pts": lambda path, xyz, extras, note: path.write_text(f"{len(xyz)}\n{text(xyz, extras)}"),
    "a.off": lambda path, xyz, extras, note: path.write_text(f"COFF\n# {note}\n{len(xyz)} 0 0\n{text(xyz, extras)}"),
    "a.obj": lambda path, xyz, extras, note: path.write_text(f"# {note}\nv " + text(xyz, [], end="\nv ")[:-2]),
}


def content(path):
    """The bytes, but for archives, whose bytes hold times and offsets."""
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=True) as archive:
            return {name: (values.dtype, values.tolist()) for name, values in archive.items()}
    if path.suffix == ".e57":
        with pye57.E57(str(path)) as file:
            header, columns = file.get_header(0), file.read_scan_raw(0)
            return header["name"].value(), header.translation.tolist(), {k: v.tolist() for k, v in columns.items()}
    return path.read_bytes()


def sphere(count, seed=0):
    points = pcrobust.sphere_trigger(count, radius=1.0).points.double().numpy()
    return points[np.random.default_rng(seed).permutation(count)]


def clean(source, target, *options):
    return main(["clean", str(source), str(target), *options])


extra_types, notes = st.tuples(*[st.sampled_from(list(PLY_TYPES))] * 2), st.text("abc XYZ:", min_size=1, max_size=9)


def build(path, xyz, types=("u4", "f8"), note="EPSG 25832", rows=slice(None)):
    extras = [np.random.default_rng(0).uniform(0, 250, len(xyz)).astype(kind)[rows] for kind in types]
    path.parent.mkdir(exist_ok=True)
    BUILDERS[path.name](path, xyz[rows], extras, note)
    return path


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=5)
@given(count=st.integers(20, 300), types=extra_types, note=notes)
def test_without_outliers_nothing_changes(tmp_path_factory, name, count, types, note):
    source = build(tmp_path_factory.mktemp("clean") / name, sphere(count), types, note)
    before = content(source)
    assert clean(source, source, "--force") == 0 and content(source) == before


@pytest.mark.parametrize("name", BUILDERS)
def test_only_the_outliers_rows_go(name, tmp_path):
    xyz = np.insert(sphere(400), [0, 77, 400], [[9, 9, 9], [-9, 9, 0], [0, -12, 0]], 0)
    expected = build(tmp_path / "expected" / name, xyz, rows=np.abs(xyz).max(1) < 5)
    assert clean(build(tmp_path / name, xyz), tmp_path / "out" / name) == 0
    assert content(tmp_path / "out" / name) == content(expected)


@pytest.mark.parametrize("name", [*FILES, *FOREIGN], ids=lambda name: getattr(name, "name", name))
def test_what_can_be_read_can_be_written(name, tmp_path):
    source = tmp_path / name
    if name in FILES:
        source.write_bytes(FILES[name][0])
    keep = np.arange(40) % 7 > 0
    write_rows(tmp_path / f"out-{source.name}", read_file(source), keep, same_format=True)
    assert np.array_equal(pcrobust.read_points(tmp_path / f"out-{source.name}"), pcrobust.read_points(source)[keep])


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_pcls_camera_keeps_count(encoding, tmp_path):
    source = FOREIGN[0].with_name(f"pcl-{encoding}.ply")
    write_rows(tmp_path / "out.ply", read_file(source), np.arange(40) < 7, same_format=True)
    assert (
        (tmp_path / "out.ply")
        .read_bytes()
        .endswith(b" 7 1 0 0\n" if encoding == "ascii" else struct.pack("<2i2f", 7, 1, 0, 0))
    )


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_an_organised_cloud_keeps_its_grid(encoding, tmp_path):
    xyz, path = np.vstack([[[9, 9, 9], [np.nan] * 3], sphere(398)]), tmp_path / f"{encoding}.pcd"
    extras = [17 * 10**17 + np.arange(400, dtype="u8"), np.arange(400, dtype="i2")]
    pcd(path, np.vstack([[[np.nan] * 3], xyz[1:]]), extras, "grid", height=20)
    expected = path.read_bytes()
    pcd(path, xyz, extras, "grid", height=20)
    assert clean(path, path, "--force") == 0 and path.read_bytes() == expected


@pytest.mark.parametrize("suffix", ["pcd", "las", "e57", "npz", "csv", "ply", "npy"])
def test_long_integers_survive_another_format_or_are_refused(suffix, tmp_path, capsys):
    times = 17 * 10**17 + np.arange(100)
    (tmp_path / "in.txt").write_text("x y z t\n" + text(sphere(100), [times]))
    if suffix in ("ply", "npy"):
        assert clean(tmp_path / "in.txt", tmp_path / f"out.{suffix}") == 1 and "64-bit" in capsys.readouterr().err
    else:
        assert clean(tmp_path / "in.txt", tmp_path / f"out.{suffix}") == 0
        assert read_file(tmp_path / f"out.{suffix}").fields["t"].tolist() == times.tolist()


@pytest.mark.parametrize("name", BUILDERS)
def test_a_full_disk_leaves_the_only_copy_whole(name, tmp_path):
    path = build(tmp_path / name, sphere(2000))
    assert clean(path, tmp_path / "whole" / name) == 0
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "whole" / name).stat().st_size - 100, limits[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.stderr", errors := io.StringIO())
            status = clean(path, path, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert status == 1 and "othing was replaced" in errors.getvalue()
    assert path.read_bytes() == before and {entry.name for entry in tmp_path.iterdir()} == {name, "whole"}


def test_a_mesh_is_never_replaced(tmp_path):
    trimesh.creation.icosphere().export(mesh := tmp_path / "mesh.ply")
    before = mesh.read_bytes()
    assert clean(mesh, tmp_path / "out.ply") == clean(mesh, mesh, "--force", "--samples", "500") == 1
    assert clean(mesh, tmp_path / "out.ply", "--samples", "500") == 0 and mesh.read_bytes() == before


def test_modes_links_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := build(tmp_path / "a.npy", np.vstack([sphere(300), [[9, 9, 9]]]))).chmod(0o600)
    (tmp_path / "link.npy").symlink_to(path)
    assert clean("~/link.npy", "~/link.npy") == 1 and clean("~/link.npy", "~/link.npy", "--force") == 0
    assert len(np.load(path)) == 300 and path.stat().st_mode & 0o777 == 0o600


def test_a_sweep_is_only_written_as_it_would_be_read(tmp_path):
    with pytest.raises(ValueError, match="exactly 5"):
        pcrobust.write_points(tmp_path / "a.pcd.bin", np.ones((5, 4), "f"))
