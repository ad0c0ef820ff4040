"""The reference models' fast paths against plain torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcrobust import models
from pcrobust._core.clouds import take
from pcrobust.models.layers import feature_neighbors, max_pool, neighbor_max


def seeded(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.integers(1, 200), st.integers(1, 40), st.sampled_from([0.2, 1, 20]))
def test_feature_neighbors_are_the_nearest(seed, count, k, spread):
    features, k = (seeded(seed, 2, count, 5) * spread).round(), min(k, count)
    squared, found = (features[:, None] - features[:, :, None]).square().sum(-1), feature_neighbors(features, k)
    assert torch.equal(squared.gather(2, found).sort().values, squared.topk(k, largest=False).values)
    assert (found.sort().values.diff() > 0).all()


@given(st.integers(0, 99), st.integers(1, 50), st.integers(1, 9), st.integers(1, 40))
def test_maxima_and_their_gradients_are_those_of_amax(seed, count, k, channels):
    features, neighbors = seeded(seed, 2, count, channels).requires_grad_(), seeded(seed, 2, count, 50).argsort()
    neighbors = neighbors[..., :k] % count
    expected = take(features, neighbors).amax(2)
    for found in (neighbor_max(features, neighbors), max_pool(take(features, neighbors))):
        assert torch.equal(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum(), features, retain_graph=True) for x in (found, expected))
        )


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 20))
def test_patches_are_encoded_alike_in_parts_and_whole(seed, clouds):
    encoder, patches = models.PatchTransformer().backbone.encoder.eval(), seeded(seed, clouds, 64, 32, 3)
    torch.testing.assert_close(encoder(patches), encoder._encode(patches))


@pytest.mark.parametrize("dynamic", [True, False])
def test_only_a_dynamic_dgcnn_rebuilds_its_graph(dynamic):
    model, graphs = models.DGCNN(width=4, k=5, dynamic=dynamic), []
    for layer in model.features.layers:
        layer.register_forward_pre_hook(lambda module, inputs: graphs.append(inputs[1].sort().values))
    model(seeded(0, 2, 60, 3))
    assert [torch.equal(graph, graphs[0]) for graph in graphs[1:]] == [not dynamic] * 2
