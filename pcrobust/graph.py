"""The kNN graph of a cloud, and its Laplacian."""

from typing import Any

import numpy as np
import torch

from pcrobust._checks import Points, as_batch
from pcrobust._threads import parallel_map
from pcrobust.neighbors import knn


def graph_laplacian(points: Points, k: int, *, backend: str = "auto") -> Any:
    """L = I − D^(−½) A D^(−½), where A joins two points if either is among the other's `k` nearest.

    The result is a sparse COO tensor, (B,N,N) or (N,N), on the points' device. For a NumPy cloud it is a SciPy CSR
    array, and for a NumPy batch a list of them.

    >>> graph_laplacian(torch.tensor([[0.0, 0, 0], [1, 0, 0]]), 1).to_dense().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    from scipy.sparse import csr_array, eye_array

    from pcrobust._graph_kernels import normalized_adjacency

    batch = as_batch(points)
    count = batch.points.shape[1]
    neighbors = knn(batch.xyz.detach(), k, backend=backend).indices.cpu().contiguous().numpy()
    graphs = parallel_map(normalized_adjacency, list(neighbors), neighbors[..., 0].size)
    matrices = [eye_array(count, format="csr") - csr_array(graph, (count, count)).sorted_indices() for graph in graphs]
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


def components(neighbors: np.ndarray, k: int, among: np.ndarray | None = None) -> np.ndarray:
    """Each point's connected component (N,), over its first `k` neighbours. Points not `among` are alone."""
    from pcrobust._graph_kernels import label_components

    return label_components(neighbors, k, np.ones(len(neighbors), bool) if among is None else among)
