"""Convolution and pooling kernels against float64 NumPy, so that they are checked where there is no PyTorch."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.graph import passes, reference
from kestrel.graph.node import topological_order


@pytest.mark.parametrize("channels", [1, 5, 16, 35])
def test_values_match_the_reference_and_gradients_pass_gradcheck(isa, channels):
    x = ks.Input((9, 8, 3))
    h = ks.relu(ks.Conv2D(channels, 3, padding="same")(x))
    h = ks.MaxPool2D(3, 2)(h + ks.tanh(ks.Conv2D(channels, 3, padding="same", groups=channels)(h)))
    net = ks.Network.from_graph(x, ks.AveragePool2D(2, 1)(ks.Conv2D(7, 2, dilation=(2, 1))(h)), seed=0)
    rng, graph = np.random.default_rng(0), net._model.graph
    data = rng.normal(size=(3, 9, 8, 3))

    (output,) = passes.expand(list(graph.outputs.values()))
    values = {x: data, **dict(zip(graph.parameters.values(), net.get_weights(), strict=True))}
    reference.evaluate(topological_order([output]), values, len(data), {})
    np.testing.assert_allclose(net.predict(data), values[output], atol=1e-5)
    assert ks.gradcheck(net, data, rng.normal(size=values[output].shape), entries=2).ok


def test_threads_change_no_bit_of_a_cnns_training_or_predictions():
    def trained(threads):
        ks.set_threads(threads)
        x = ks.Input((24, 24, 2))
        h = ks.MaxPool2D(3, 2)(ks.softplus(ks.Conv2D(24, 3, padding="same")(x)))
        h = ks.BatchNorm()(ks.Conv2D(24, 3, 2, "same", groups=24)(h))
        net = ks.Network.from_graph(x, ks.GlobalAveragePool()(h), seed=0)
        net.fit(data, data[:, 0, :, 0], epochs=1, batch_size=41, progress=False)
        return [*net.get_weights(), net.predict(data[:9])]

    data, before = np.random.default_rng(0).normal(size=(70, 24, 24, 2)), ks.threads()
    try:
        np.testing.assert_equal(trained(1), trained(3))
    finally:
        ks.set_threads(before)
