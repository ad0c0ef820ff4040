"""Each fast path against a naive oracle."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pcrobust
from pcrobust import Clouds
from pcrobust._core.clouds import take
from pcrobust.geometry import graph, planes, sampling
from pcrobust.testing import clouds

BACKENDS = ["numba", "torch", pytest.param("keops", marks=pytest.mark.skipif(sys.platform == "win32", reason="KeOps"))]
GRID = torch.cartesian_prod(*[torch.arange(5.0, dtype=torch.float64)] * 3)


def all_distances(points, queries=None):
    distances = ((points if queries is None else queries)[..., None, :3] - points[..., None, :, :3]).norm(dim=-1)
    return distances + torch.zeros(points.shape[-2]).fill_(torch.inf).diag() if queries is None else distances


def dense_laplacian(cloud, k):
    adjacency = torch.zeros(len(cloud), len(cloud), dtype=torch.float64)
    adjacency.scatter_(1, all_distances(cloud).topk(k, largest=False).indices, 1)
    adjacency = adjacency.maximum(adjacency.T)
    scale = adjacency.sum(1).rsqrt()
    return torch.eye(len(cloud)) - scale[:, None] * adjacency * scale


@pytest.mark.parametrize("backend", BACKENDS)
class TestBackends:
    @given(clouds(min_points=2, channels=4), st.integers(1, 7), st.booleans())
    def test_knn(self, backend, points, k, with_queries):
        k, queries = min(k, points.shape[1] - 1), points[:, :40].flip(-1) if with_queries else None
        expected = all_distances(points, queries).topk(k, largest=False)
        found = pcrobust.knn(points, k, queries=queries, backend=backend)
        torch.testing.assert_close(found.distances, expected.values, rtol=1e-12, atol=0)
        assert torch.equal(found.indices, expected.indices)

    @given(clouds(min_points=6, max_points=80))
    def test_laplacian(self, backend, points):
        expected = torch.stack([dense_laplacian(cloud, 5) for cloud in points])
        torch.testing.assert_close(pcrobust.graph_laplacian(points, 5, backend=backend).to_dense(), expected)

    def test_a_duplicate_is_not_its_own_neighbour(self, backend):
        distances, indices = pcrobust.knn(torch.ones(16, 3, dtype=torch.float64), 4, backend=backend)
        assert not distances.any() and (indices != torch.arange(16)[:, None]).all()
        assert all(len(set(row)) == 4 for row in indices.tolist())

    def test_ties_do_not_follow_the_order(self, backend):
        order = torch.randperm(len(GRID))
        plain, shuffled = (pcrobust.knn(points, 4, backend=backend).indices for points in (GRID, GRID[order]))
        assert torch.equal(order[shuffled], plain[order])

    def test_far_from_the_origin(self, backend):
        points = torch.rand(300, 3, dtype=torch.float64)
        far = points + torch.tensor([5e5, 5e6, 0])
        assert torch.equal(pcrobust.knn(far, 3, backend=backend).indices, pcrobust.knn(points, 3).indices)

    def test_what_keops_gets_silently_wrong(self, backend):
        single = torch.rand(3, 1, 3, dtype=torch.float64)
        assert pcrobust.knn(single, 1, queries=single, backend=backend).indices.shape == (3, 1, 1)
        for points, message in (
            (torch.rand(4, 3), "between 1 and 3"),
            (torch.rand(2, 0, 3), "empty"),
            (GRID / 0, "finite"),
        ):
            with pytest.raises(ValueError, match=message):
                pcrobust.knn(points, 4, backend=backend)

    def test_gradient_is_finite_at_distance_zero(self, backend):
        points = torch.cat([GRID[:9], GRID[:1]]).requires_grad_()
        pcrobust.knn(points, 2, backend=backend).distances.sum().backward()
        assert points.grad.isfinite().all() and points.grad.any()


@pytest.mark.parametrize("k", [1, 40, 200])
def test_tree_on_a_large_uneven_cloud(k):
    from scipy.spatial import cKDTree

    points = np.random.default_rng(0).standard_cauchy((6000, 3))
    np.testing.assert_allclose(pcrobust.knn(points, k).distances, cKDTree(points).query(points, k + 1)[0][:, 1:])


def test_geometry_ignores_autocast():
    points = torch.rand(200, 3) + 100
    with torch.autocast("cpu", torch.bfloat16):
        found = pcrobust.knn(points, 5, backend="torch")
    assert found.distances.dtype == torch.float32 and torch.equal(found.indices, pcrobust.knn(points, 5).indices)


def naive_farthest(cloud, count):
    chosen = [int((cloud - cloud.mean(0)).norm(dim=1).argmax())]
    while len(chosen) < count:
        chosen.append(int(all_distances(cloud[chosen], cloud).amin(1).argmax()))
    return chosen


@given(clouds(min_points=3, max_points=700, max_batch=2), st.integers(1, 150))
def test_farthest_points(points, count):
    count = min(count, points.shape[1])
    expected = [naive_farthest(cloud, count) for cloud in points]
    assert pcrobust.farthest_point_sample(points, count).tolist() == expected
    assert sampling._farthest_in_torch(points, count).tolist() == expected


@pytest.mark.parametrize("layout", ["random", "sorted", "with a remote point", "mostly one point"])
def test_farthest_points_over_many_buckets(layout):
    cloud = torch.rand(6000, 3, dtype=torch.float64)
    if layout == "sorted":
        cloud = cloud[cloud[:, 0].argsort()]
    cloud[0] += 1e4 * (layout == "with a remote point")
    if layout == "mostly one point":
        cloud[500:] = cloud[500].clone()
    assert torch.equal(cloud[pcrobust.farthest_point_sample(cloud, 60)], cloud[naive_farthest(cloud, 60)])


def test_rounding_of_the_centroid_does_not_pick_the_start():
    grid = torch.cartesian_prod(*[torch.arange(12, dtype=torch.float64) * 0.1] * 3)
    shuffled = torch.stack([grid[torch.randperm(len(grid))] for _ in range(20)])
    assert len(take(shuffled, pcrobust.farthest_point_sample(shuffled, 8)).unique(dim=0)) == 1


def test_farthest_points_with_ties_and_duplicates():
    order = torch.randperm(len(GRID))
    assert torch.equal(order[pcrobust.farthest_point_sample(GRID[order], 99)], pcrobust.farthest_point_sample(GRID, 99))
    repeated = torch.rand(8, 3).repeat(40, 1)
    assert sorted(pcrobust.farthest_point_sample(repeated, 320).tolist()) == list(range(320))


def test_numpy_laplacian_is_scipy():
    cloud = torch.rand(30, 3, dtype=torch.float64)
    np.testing.assert_allclose(pcrobust.graph_laplacian(cloud.numpy(), 4).toarray(), dense_laplacian(cloud, 4))


@given(clouds(min_points=32, max_points=150, max_batch=1), st.sampled_from([1.0, 10.0, 40.0]))
def test_wavelets_against_the_eigendecomposition(points, scale):
    values, vectors = torch.linalg.eigh(dense_laplacian(points[0], 20))
    exact = (vectors * (scale * values) * (-scale * values).exp() @ vectors.T)[
        pcrobust.farthest_point_sample(points[0], 32)
    ]
    torch.testing.assert_close(pcrobust.graph_wavelets(points[0], scale=scale).double(), exact, atol=3e-4, rtol=0)
    margin = exact - 0.1 * exact.gather(1, pcrobust.farthest_point_sample(points, 32).T)
    members = pcrobust.graph_wavelet_segments(points[0], scale=scale, cover=False)
    assert torch.equal(members[margin.abs() > 3e-4], (margin > 0)[margin.abs() > 3e-4])


@pytest.mark.filterwarnings("ignore")
def test_wavelets_against_pygsp(shapes):
    import pygsp

    cloud = shapes[0][1, :400].double()
    peer = pygsp.graphs.Graph((dense_laplacian(cloud, 20) < 0).double().numpy(), lap_type="normalized")
    peer.estimate_lmax()
    impulses = np.eye(400)[:, pcrobust.farthest_point_sample(cloud, 32)]
    expected = pygsp.filters.MexicanHat(peer, Nf=2, scales=[10]).filter(impulses, method="chebyshev", order=40)
    np.testing.assert_allclose(pcrobust.graph_wavelets(cloud).T, expected[..., 1], atol=3e-4)


@pytest.mark.parametrize("cut", [pcrobust.graph_wavelet_segments, pcrobust.ball_segments, pcrobust.voxel_segments])
@given(points=clouds(min_points=33))
def test_segments_follow_a_shuffle(cut, points):
    order, members = torch.randperm(points.shape[1]), cut(points)
    assert members.shape == (len(points), 32, points.shape[1]) and members.any(2).all()
    assert torch.equal(cut(points[:, order]), members[..., order])


def test_wavelet_segments_do_not_jump_a_gap():
    sheet = torch.rand(300, 3) * torch.tensor([1, 1, 0])
    members = pcrobust.graph_wavelet_segments(torch.cat([sheet, sheet + torch.tensor([0, 0, 0.4])]), cover=False)
    assert not (members[:, :300].any(1) & members[:, 300:].any(1)).any()


@pytest.mark.parametrize("cloud", [torch.cat([GRID, GRID + 1e3]), torch.cat([GRID, GRID[:1] - 99]), GRID[:2], GRID * 0])
def test_awkward_graphs_label_every_point(cloud):
    assert pcrobust.graph_wavelets(cloud).isfinite().all() and pcrobust.graph_wavelet_segments(cloud).any(0).all()


@pytest.mark.parametrize("has_kernels", [True, False])
@given(clouds(min_points=48, max_batch=1))
def test_local_planes(monkeypatch, has_kernels, points):
    monkeypatch.setattr(planes, "has_kernels", lambda values: has_kernels)
    xyz, neighbors = points[0].numpy(), pcrobust.knn(points, 16).indices
    _, normals, found = (part[0].numpy() for part in planes.local_planes(points, neighbors))
    patches = np.concatenate([xyz[:, None], xyz[neighbors[0]]], 1)
    centred = patches - patches.mean(1, keepdims=True)
    spreads = np.linalg.svd(centred, compute_uv=False)[:, ::-1] / np.sqrt(17)
    tolerance = 0.08 * spreads[:, 2:]  # Newton's method is slow at a double root, as on a line
    assert (np.abs(found - spreads) <= tolerance).all()
    assert (np.einsum("nki,ni->nk", centred, normals).std(1) <= spreads[:, 0] + tolerance[:, 0]).all()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_padding_repeats_a_clouds_own_points(sizes):
    ragged = [torch.rand(size, 4) for size in sizes]
    for cloud, padded in zip(ragged, sampling.resized(Clouds.of(ragged), 32).points):
        assert torch.equal(padded[: len(cloud)], cloud) and torch.equal(padded.unique(dim=0), cloud.unique(dim=0))


@given(clouds(min_points=4, max_batch=1), st.integers(1, 3))
def test_components_against_scipy(points, k):
    from scipy.sparse.csgraph import connected_components

    neighbors, among = pcrobust.knn(points[0].numpy(), 3).indices, (torch.rand(points.shape[1]) < 0.8).numpy()
    links = np.zeros((len(among),) * 2)
    np.put_along_axis(links, neighbors[:, :k], 1, 1)
    expected = connected_components(links * among * among[:, None], directed=False)[1]
    links, among = torch.from_numpy(neighbors[:, :k]), torch.from_numpy(among)
    found = graph.components(links[None], among[None])[0].numpy()
    assert np.array_equal(found == found[:, None], expected == expected[:, None])
    assert np.array_equal(graph._components_in_torch(links, among), found)


def test_threads_do_not_change_results(shapes, monkeypatch):
    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        points, whole = shapes[0][:7], shapes[0].flatten(0, 1)
        return pcrobust.knn(whole, 5), pcrobust.farthest_point_sample(points, 500), pcrobust.denoise(points, evidence=0)

    torch.testing.assert_close(results(3), results(1), rtol=0, atol=0)
