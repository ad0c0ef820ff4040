"""The kNN graph of a cloud, and its Laplacian."""

from typing import Any

import numpy as np
import torch

from pcrobust._core.checks import Points, as_batch, to_host
from pcrobust._core.threads import parallel_map
from pcrobust.geometry.neighbors import knn, spatial_order
from pcrobust.geometry.ordering import take


def graph_laplacian(points: Points, k: int, *, backend: str = "auto") -> Any:
    """L = I − D^(−½) A D^(−½), where A joins two points if either is among the other's `k` nearest.

    The result is a sparse COO tensor, (B,N,N) or (N,N), on the points' device. For a NumPy cloud it is a SciPy CSR
    array, and for a NumPy batch a list of them.

    >>> graph_laplacian(torch.tensor([[0.0, 0, 0], [1, 0, 0]]), 1).to_dense().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    batch = as_batch(points)
    count, orders = batch.points.shape[1], np.stack([spatial_order(cloud) for cloud in to_host(batch.xyz)])
    ordered = take(batch.xyz.detach(), torch.from_numpy(orders).to(batch.points.device))
    neighbors = knn(ordered, k, backend=backend).indices.cpu().contiguous().numpy()
    matrices = parallel_map(lambda cloud: _laplacian(neighbors[cloud], orders[cloud]), range(len(orders)), orders.size)
    if batch.numpy:
        matrices = [matrix.astype(batch.xyz.numpy().dtype) for matrix in matrices]
        return matrices[0] if batch.single else matrices
    entries = [matrix.tocoo() for matrix in matrices]
    indices = np.hstack([[np.full(part.nnz, cloud), part.row, part.col] for cloud, part in enumerate(entries)])
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices[int(batch.single) :]),
        torch.from_numpy(np.concatenate([part.data for part in entries])).to(batch.points.dtype),
        (*points.shape[:-1], count),
        is_coalesced=True,
        check_invariants=False,
    ).to(batch.points.device)


def _laplacian(neighbors: np.ndarray, order: np.ndarray) -> Any:
    """From the `neighbors` among the points in `order`, and back in the points' own order."""
    from scipy.sparse import csr_array, eye_array

    from pcrobust.geometry._graph_kernels import symmetric_graph

    (columns, starts), shape = symmetric_graph(neighbors), (len(order), len(order))
    degrees = np.diff(starts)
    adjacency = np.repeat(degrees**-0.5, degrees) * (degrees**-0.5)[columns]
    local = eye_array(len(order), format="csr") - csr_array((adjacency, columns, starts), shape)
    matrix = csr_array((local.data, order.astype(np.int32)[local.indices], local.indptr), shape)[order.argsort()]
    matrix.sort_indices()
    return matrix


def components(neighbors: np.ndarray, k: int, among: np.ndarray | None = None) -> np.ndarray:
    """Each point's connected component (N,), over its first `k` neighbours. Points not `among` are alone."""
    from pcrobust.geometry._graph_kernels import label_components

    return label_components(neighbors, k, np.ones(len(neighbors), bool) if among is None else among)
