"""Files as other programs write them. Point i is (i % 5 / 2 - 1, i // 5 / 4 - 1, i % 7 / 8 + 0.25)."""

import io
import struct
import zipfile
from pathlib import Path

import laspy
import numpy as np
import pye57
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypcd4 import PointCloud

import pcrobust
from pcrobust.data.files import read_file

FOREIGN = sorted(Path(__file__).with_name("foreign").iterdir())  # written by PCL's and PDAL's own tools
ROW = np.arange(40)
XYZ = np.stack([ROW % 5 / 2 - 1, ROW // 5 / 4 - 1, ROW % 7 / 8 + 0.25], 1)
COLOUR = np.tile([90, 80, 70], (40, 1))
VERTEX = "element vertex 40\nproperty float x\nproperty float y\nproperty float z\n"


def ply(encoding, elements, body):
    return f"ply\nformat {encoding} 1.0\n{elements}end_header\n".encode() + body


def lines(template):
    return "".join(template.format(*point) for point in XYZ).encode()


def packed(template, *extra):
    return b"".join(struct.pack(template, *point, *extra) for point in XYZ)


RGB = "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
PADDED = (
    b"FIELDS x y z _ i _ ring\nSIZE 4 4 4 1 4 1 2\nTYPE F F F U F U U\nCOUNT 1 1 1 4 1 0 1\nPOINTS 40\nDATA binary\n"
)
RAGGED = b"".join(struct.pack(f">3fB{i % 3}h", *point, i % 3, *range(i % 3)) for i, point in enumerate(XYZ))
FILES = {
    "coloured.off": (b"COFF\n40 0 0\n" + lines("{} {} {} 90 80 70\n"), [90, 80, 70]),
    "normals.obj": (lines("vn 0 1 0\nv {} {} {} 90 80 70\n"), [90, 80, 70, 0, 1, 0]),
    "two lines.ply": (ply("ascii", VERTEX + RGB, lines("{} {} {} \n90 80 70 \n")), [90, 80, 70]),
    "notepad.ply": (ply("ascii", VERTEX, lines("{} {} {}\n")).decode().replace("\n", "\r\n").encode("utf-16"), []),
    "list.ply": (
        ply("binary_little_endian", VERTEX + "property list uchar float f\n", packed("<3fB2f", 2, 5, 6)),
        [5, 6],
    ),
    "ragged.ply": (ply("binary_big_endian", VERTEX + "property list uint8 int16 views\n", RAGGED), []),
    "padded.pcd": (PADDED + packed("<3f4xfH", 60, 3), [60, 3]),
    "counted.bin": (struct.pack("<f", 40) + packed("<11f", *range(8)), list(range(8))),
    "sweep.pcd.bin": (packed("<5f", 60, 3), [60, 3]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_channel_is_read(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name][0])
    assert pcrobust.read_points(tmp_path / name).tolist() == [[*point, *FILES[name][1]] for point in XYZ.tolist()]


@pytest.mark.parametrize("path", FOREIGN, ids=lambda path: path.name)
def test_what_pcl_and_pdal_write(path):
    fields = {name.lower(): values for name, values in read_file(path).fields.items()}
    order = np.lexsort([fields["x"], fields["y"]])
    assert np.array_equal(pcrobust.read_points(path)[order, :3], XYZ)
    assert np.array_equal(np.stack([fields[name] for name in ("red", "green", "blue")], 1), COLOUR)
    assert np.array_equal(fields["h_0" if path.name.startswith("pcl") else "intensity"][order], ROW)


def test_a_mesh_of_triangles_and_quads(tmp_path):
    faces = struct.pack("<B3iB4iB3i", 3, 0, 1, 5, 4, 0, 4, 39, 35, 3, 0, 1, 5)
    elements = VERTEX + "element face 3\nproperty list uchar int vertex_indices\n"
    (tmp_path / "mesh.ply").write_bytes(ply("binary_little_endian", elements, packed("<3f") + faces))
    assert read_file(tmp_path / "mesh.ply").triangles.tolist() == [[0, 1, 5], [0, 4, 39], [0, 39, 35], [0, 1, 5]]


def test_a_vector_dimension_in_las(tmp_path):
    cloud = laspy.create(point_format=6)
    cloud.add_extra_dim(laspy.ExtraBytesParams("tint", "3u2"))
    cloud.x, cloud.y, cloud.z = XYZ.T
    cloud.tint = COLOUR
    cloud.write(tmp_path / "scan.las")
    assert np.array_equal(pcrobust.read_points(tmp_path / "scan.las")[:, -3:], COLOUR)


def test_the_scans_of_an_e57_are_moved_to_their_poses(tmp_path):
    columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), XYZ.T))
    with pye57.E57(str(tmp_path / "site.e57"), "w") as file:
        file.write_scan_raw(columns | {"cartesianInvalidState": 2 * (ROW == 0).astype("b")})
        file.write_scan_raw(columns, rotation=np.array([0, 0, 0, 1.0]), translation=np.array([5e5, 0, 0]))
    expected = np.vstack([XYZ[1:], XYZ * [-1, -1, 1] + [5e5, 0, 0]])
    np.testing.assert_allclose(pcrobust.read_points(tmp_path / "site.e57"), expected, atol=1e-9)


@pytest.mark.parametrize("channels", [3, 5, 6, 8])
def test_a_headerless_file_is_not_trusted_on_its_size(channels, shapes, tmp_path):
    cloud = np.hstack([shapes[0][1], np.random.default_rng(0).random((1024, channels - 3), np.float32)])
    cloud.tofile(tmp_path / "scan.bin")
    with pytest.raises(ValueError, match="channels="):
        pcrobust.read_points(tmp_path / "scan.bin")
    assert np.array_equal(pcrobust.read_points(tmp_path / "scan.bin", channels=channels), cloud)


def test_headers_past_the_limit(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (3 * 10**9, 3)}
    )
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, (tmp_path / "a.bin").open("wb") as sparse:
        archive.writestr("points.npy", header.getvalue())
        sparse.truncate(16 * 20_000_001)
    for suffix in ("npy", "npz", "bin"):
        with pytest.raises(ValueError, match="limit is 20,000,000"):
            pcrobust.read_points(tmp_path / f"a.{suffix}")


@given(st.sampled_from([name for name in FILES if name[-3:] in ("ply", "pcd", "off")]), st.integers(30, 300))
def test_a_file_that_is_cut_short_is_refused(tmp_path_factory, name, missing):
    (path := tmp_path_factory.mktemp("cut") / name).write_bytes(FILES[name][0][: -2 * missing])
    with pytest.raises(ValueError, match="cut short|no whole header"):
        pcrobust.read_points(path)


def test_other_libraries_read_what_is_written(tmp_path):
    for suffix in ("pcd", "las", "e57"):
        pcrobust.write_points(tmp_path / f"a.{suffix}", np.hstack([XYZ, COLOUR]), names=[*"xyz", "R", "G", "B"])
    assert np.array_equal(PointCloud.from_path(tmp_path / "a.pcd").numpy(("x", "y", "z")), XYZ)
    assert np.array_equal(laspy.read(tmp_path / "a.las").red, 256 * COLOUR[:, 0])
    assert np.array_equal(pye57.E57(str(tmp_path / "a.e57")).read_scan_raw(0)["colorBlue"], COLOUR[:, 2])
