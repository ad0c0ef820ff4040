import numpy as np
import pandas as pd
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from pypcd4 import Encoding, PointCloud

import pcrobust
from pcrobust.data.files import read_file
from pcrobust.geometry.preparation import AXES, up_rotation
from pcrobust.testing import clouds

ROWS = [[665187.522077, 5648349.895035, -241.5, 117], [0.1, 2.0, 3e-7, 0], [0.1, 2.0, 3e-7, 0]]
NAMES = ["x", "y", "z", "red", "green", "blue", "confidence"]


def table(separator, head="", decimal=".", end="\n"):
    return head + "".join(separator.join(map(str, row)).replace(".", decimal) + end for row in ROWS)


def frame(**options):
    return pd.DataFrame(ROWS, **options)


TEXTS = {
    "plain.xyz": table(" "),
    "aligned.txt": table("   ", "\n\n", end="  \r\n\r\n"),
    "counted.pts": table(" ", "3\n"),
    "cloudcompare.asc": table(",", "//X,Y,Z,Intensity\n3\n"),
    "spaced.CSV": table(", ", "# made in 2020, by scanner 1 2\n"),
    "excel.csv": table(";", "\ufeffScan of 1 May;;;\n;;;\nX;Y;Z;Höhe\n", ",", "\r\n") + ";;;\r\n",
    "trailing.csv": table(",", "x,y,z,i,\n", end=",\n"),
    "tabs.txt": table("\t", "X [m]\tY [m]\tZ [m]\tI\n", ","),
    "decimal commas.xyz": table(" ", decimal=","),
    "pandas.csv": frame(columns=[*"xyzi"], index=[4, 8, 9]).to_csv(),
    "unnamed.csv": frame().to_csv(),
    "no index.csv": frame().to_csv(index=False),
    "reordered.csv": frame(columns=[*"xyzi"]).assign(name="a b")[["name", *"izyx"]].to_csv(index=False, quoting=1),
    "quoted commas.csv": frame(columns=[*"xyzi"]).to_csv(index=False, decimal=","),
    "surveyed.csv": frame(columns=["Easting", "Northing", "Elevation", "i"])
    .iloc[:, [3, 1, 0, 2]]
    .to_csv(index_label="Point"),
    "ros.csv": frame(columns=["field.x", "field.y", "field.z", "%time"]).iloc[:, [3, 0, 1, 2]].to_csv(index=False),
    "camel.tsv": frame(columns=["PosX", "PosY", "PosZ", "t"]).iloc[:, [3, 2, 1, 0]].to_csv(index=False, sep="\t"),
    "units.txt": table(" ", "X (m) Y (m) Z (m) I\n"),
    "old mac.xyz": table(" ", end="\r").replace("-241", "\u2212241"),
    "scalar field.asc": table(" ", "//X Y Z Scalar field\n"),
    "missing.csv": table(",", "x,y,z,i\n,,,5\n") + "nan,NaN,1,2\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(name, encoding, tmp_path):
    (tmp_path / name).write_bytes(TEXTS[name].lstrip("\ufeff" * (encoding != "utf-8")).encode(encoding))
    assert pcrobust.read_points(tmp_path / name).tolist() == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.xyz", "1 2 3\n4 5 6\n7 8", "line 3"),
        ("word.csv", "x,y,z\n1,2,3\n4,five,6", "line 3"),
        ("first.csv", "x,y,z,i\n12 m,2,3,4\n5,6,7,8", "line 2"),
        ("first.xyz", "1 two 3\n4 5 6", "line 1"),
        ("flat.csv", "x,y\n1,2", "three numbers"),
        ("thousands.txt", "1,234.5\t2.5\t3.5", "thousands|three numbers"),
        ("index.txt", "".join(f"{i} 0.5 0.6 0.7\n" for i in range(9)), "index or x"),
        ("time.txt", "".join(f"7.{i} 0.5 0.6 0.7\n" for i in range(9)), "a time"),
        ("empty.ply", "", "0 bytes"),
        ("nan.xyz", "nan nan nan", "no point"),
        ("cloud.rcp", "?", ".laz"),
        ("time.csv", "time,a,b,c\n1,2,3,4", r"\['time', 'a', 'b', 'c'\]"),
        ("two.csv", "acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z\n1,2,3,4,5,6", "unclear"),
        ("no z.csv", "time,x,y\n1,2,3", "unclear"),
        ("error.csv", "x,y,z\n1,2,3\n#DIV/0!,5,6", "line 3"),
        ("cut.off", "OFF\n3 10 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2", "cut short"),
        ("cut.stl", "solid a\nfacet normal 0 0 1", "cut short"),
        ("huge.ply", "ply\nformat ascii 1.0\nelement vertex 3000000000\nend_header\n", "limit"),
        ("huge.pcd", "FIELDS x\nSIZE 4\nTYPE F\nPOINTS 3000000000\nDATA binary\n", "limit"),
        ("huge.off", "OFF\n3000000000 0 0\n", "limit"),
        ("flat.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3", "no area"),
        *(
            (f"page.{suffix}", "<html>Quota exceeded</html>", "cannot read .* a web page")
            for suffix in ["npy", "npz", "pcd", "ply", "las", "bin", "stl", "obj", "off", "e57"]
        ),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message) as raised:
        pcrobust.read_points(tmp_path / name)
    assert name in str(raised.value)


@pytest.mark.parametrize("suffix", ["ply", "pcd", "las", "laz", "e57", "npy", "npz", "xyz", "pts", "csv"])
def test_writing_loses_nothing(suffix, tmp_path):
    generator, path = np.random.default_rng(0), tmp_path / f"cloud.{suffix}"
    cloud = np.hstack(
        [generator.random((60, 3)) + [5e5, 5e6, 0], generator.integers(256, size=(60, 3)), generator.random((60, 1))]
    )
    cloud[7] = cloud[3]
    pcrobust.write_points(path, cloud, names=NAMES)
    points, names = pcrobust.read_points(path), list(read_file(path).fields)
    columns = [(names if "red" in names else NAMES).index(name) for name in NAMES]
    cloud[:, 3:6] *= 256 if suffix[0] == "l" else 1  # LAS has 16-bit colours
    np.testing.assert_allclose(points[:, columns], cloud, rtol=0, atol=2e-9 * (suffix[0] == "l"))
    pcrobust.write_points(tmp_path / f"again.{suffix}", points, names=names, like=path)
    np.testing.assert_array_equal(pcrobust.read_points(tmp_path / f"again.{suffix}"), points)
    if suffix not in ("xyz", "pts", "csv"):
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(ValueError, match="cannot read"):
            pcrobust.read_points(path)


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_drops_only_nan_rows(encoding, tmp_path):
    cloud = np.tile(np.float32([[1, 2, 3, 4], [np.nan, 0, 0, 5], [6, 7, 8, np.nan]]), (30, 1))
    PointCloud.from_xyzi_points(cloud).save(tmp_path / "scan.pcd", encoding)
    np.testing.assert_array_equal(pcrobust.read_points(tmp_path / "scan.pcd"), cloud[np.arange(90) % 3 != 1])


@pytest.mark.parametrize("suffix", ["off", "obj", "stl", "glb", "ply"])
def test_meshes_are_sampled_by_area(suffix, tmp_path):
    scene = trimesh.Scene(trimesh.creation.box([1, 1, 1]))
    scene.add_geometry(
        trimesh.creation.box([2, 2, 2]), transform=trimesh.transformations.translation_matrix([10, 0, 0])
    )
    (scene if suffix in ("glb", "obj") else scene.to_mesh()).export(tmp_path / f"boxes.{suffix}")
    points = pcrobust.read_points(tmp_path / f"boxes.{suffix}", samples=4000)
    assert points.shape == (4000, 3) and (points[:, 0] > 5).mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(("name", "head", "prefix"), [("a.off", "OFF3 0 0\n", ""), ("a.obj", "", "v ")])
def test_a_faceless_mesh_gives_its_vertices(name, head, prefix, tmp_path):
    (tmp_path / name).write_text(head + "".join(f"{prefix}{x} {y} {z}\n" for x, y, z, _ in ROWS))
    assert pcrobust.read_points(tmp_path / name).tolist() == [row[:3] for row in ROWS]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "laspy", None)
    (tmp_path / "scan.las").write_text("?")
    with pytest.raises(ImportError, match="pip install laspy"):
        pcrobust.read_points(tmp_path / "scan.las")


@given(clouds(channels=4))
def test_prepare_ignores_place_and_units(points):
    moved = torch.cat([points[..., :3] * 40 + torch.tensor([5e5, 5e6, 0]), points[..., 3:]], -1)
    prepared = pcrobust.prepare(moved, size=128)
    assert (
        prepared.dtype == torch.float32 and prepared.shape[1] == 128 and prepared[..., :3].norm(dim=-1).max() < 1.00001
    )
    torch.testing.assert_close(prepared, pcrobust.prepare(points, size=128))


def test_prepare_stands_an_object_up_and_is_not_shrunk_by_outliers(shapes):
    lamp = shapes[0][6]
    z_up = torch.stack([-lamp[:, 0], lamp[:, 2], lamp[:, 1]], 1)
    far = torch.cat([50 * torch.randn(5, 3), 0.01 * torch.randn(20, 3) + 9])
    torch.testing.assert_close(pcrobust.prepare(torch.cat([z_up, far]), up="z"), lamp)


@given(st.sampled_from(list(AXES)) | st.tuples(*[st.integers(-3, 3)] * 3).filter(any), st.sampled_from("xyz"))
def test_any_direction_can_be_up(up, to):
    vector = torch.tensor(AXES[up])[:, 1] if isinstance(up, str) else torch.tensor(up)
    assert not isinstance(up, str) or vector["xyz".index(up[-1])] == (-1 if up[0] == "-" else 1)
    turn, eye = up_rotation(up, to), torch.eye(3).double()
    torch.testing.assert_close((turn @ turn.T, turn.det().item()), (eye, 1.0))
    torch.testing.assert_close(vector.double() @ turn / vector.double().norm(), eye["xyz".index(to)])


REAL = {
    "000008.bin": (17238, 4),
    "diamond.xyz": (6, 6),
    "lamppost.pcd": (1771, 3),
    "milk.pcd": (12575, 7),
    "model.pcd": (100_000, 3),
    "object_template_0.pcd": (1397, 3),
    "points_cloudcompare.xyz": (101, 7),
    "samp11-utm.pcd": (38010, 3),
}


def test_every_real_file(data):
    for path in sorted((data / "files").iterdir()):
        points = pcrobust.read_points(path)
        assert points.shape == REAL.get(path.name, points.shape) and np.ptp(points[:, :3], axis=0).min() > 0, path
        assert np.isfinite(pcrobust.prepare(points)[:, :3]).all()
    assert pcrobust.read_points(data / "files" / "points_agisoft.xyz")[0, 1] == 5648349.895035
