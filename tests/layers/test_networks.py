"""Convolutional and recurrent networks keep the promises that dense ones do."""

import pickle

import numpy as np
import pytest

import kestrel as ks


def convolutional(x):
    h = ks.relu(ks.BatchNorm()(ks.Conv2D(4, 3, padding="same", bias=False)(x)))
    h = ks.MaxPool2D(2, ceil_mode=True)(ks.Conv2D(4, 2, groups=4)(ks.Pad(1, "reflect")(h)))
    h = ks.relu6(ks.Conv2D(4, 1, groups=2)(h))
    return ks.concatenate([ks.GlobalMaxPool()(h), ks.Flatten()(ks.AveragePool2D(3, 2, "same")(h))])


def recurrent(x):
    return ks.LSTM(3)(ks.LayerNorm()(ks.GRU(3, sequences=True, bidirectional=True)(x)))


@pytest.fixture(params=[(convolutional, (6, 5, 2)), (recurrent, (5, 2))], ids=["convolutional", "recurrent"])
def trained(request):
    (build, shape), rng = request.param, np.random.default_rng(0)
    source = ks.Input(shape)
    net = ks.Network.from_graph(source, ks.Dense(2)(build(source)), seed=0)
    x, y = rng.standard_normal((21, *shape), np.float32), rng.standard_normal((21, 2), np.float32)
    history = net.fit(x, y, optimizer=ks.Adam(0.01), epochs=10, batch_size=8, seed=0, progress=False)
    assert history.loss[-1] < history.loss[0]
    return net, x, y


def test_copies_and_contexts_predict_the_same_bits_and_train_on_alike(trained, tmp_path):
    net, x, y = trained
    net.save(tmp_path / "net.safetensors")
    copies, context = [ks.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net))], net.context()
    for _ in range(2):
        for other in (*copies, context):
            np.testing.assert_array_equal(other.predict(x), net.predict(x))
        for each in (net, *copies):
            each.fit(x, y, epochs=1, progress=False)


def test_gradients_pass_the_check(trained):
    net, x, y = trained
    assert ks.gradcheck(net, x[:4], y[:4]).ok


def test_a_nan_reaches_its_own_row_and_no_other(trained, isa):
    net, x, _ = trained
    expected = net.predict(x)
    for position in (0, 7, -1):
        spoiled = x.copy()
        spoiled[3].flat[position] = expected[3] = np.nan
        np.testing.assert_array_equal(net.predict(spoiled), expected)


def test_any_true_value_makes_two_directions():
    assert ks.LSTM(3, bidirectional=2)(ks.Input((5, 2))).shape[-1] == 6


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (ks.Conv2D(4, 9), (8, 8, 3), "does not fit"),
        (ks.Conv2D(4, 3), (8, 8), r"\(batch, height, width, channels\)"),
        (ks.Conv1D(10**6, 1, groups=10**6), (1, 2 * 10**6), "up to 4,096 groups"),
        (ks.MaxPool2D(2, padding=3), (8, 8, 3), "would hold no data"),
        (ks.AveragePool2D(10**9, 1, "same"), (8, 8, 3), "positions"),
        (ks.Pad(10**6, "wrap"), (2, 1), "would repeat"),
        (ks.LSTM(3), (4,), r"\(batch, time, features\)"),
        (ks.GRU(3), (10**7, 2), "in pieces"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused_at_once(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(ks.Input(shape))
