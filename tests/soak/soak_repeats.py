"""The same calls a great many times, with the same results and in the same memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kestrel as ks


def test_ten_million_predictions(stays_flat):
    x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    net = ks.Network([8, 16, 16, 2], seed=0)
    context, small, out = net.context(), ks.quantize(ks.Network([8, 64, 64, 2], seed=0), x), np.empty(2, np.float32)
    calls = [
        lambda: net.predict(x[0]),
        lambda: net.predict(x[1], out=out),
        lambda: net.predict(x),
        lambda: net.predict(x[2].tolist()),
        lambda: net.predict(x.astype(np.float64, order="F")),
        lambda: net.run({"input": x})["output"],
        lambda: net.run({"input": x[3]}, {"output": out})["output"],
        lambda: context.predict(x),
        lambda: small.predict(x),
        lambda: small.predict_int8(x.astype(np.int8)),
    ]
    expected = [call().tobytes() for call in calls]

    def predict(i):
        assert calls[i % 10]().tobytes() == expected[i % 10]

    stays_flat(predict, 10_000_000, "10,000,000 predictions")


def test_refused_calls(stays_flat):
    net, x = ks.Network([8, 8], seed=0), np.ones((2, 8), np.float32)
    step = net.trainer()
    calls = [
        lambda: net.predict(x[:, 1:].copy()),
        lambda: net.predict(out := x.copy(), out),
        lambda: net.run({"input": x.copy()}, {"output": x[0].copy()}),
        lambda: step(x.copy(), x * np.nan),
        lambda: ks.matmul(x.copy(), x),
    ]

    def refuse(i):
        with pytest.raises(ValueError, match=r"shape|overlaps|finite|multiply"):
            calls[i % 5]()

    stays_flat(refuse, 100_000, "100,000 refused calls")


def test_ten_thousand_cycles_of_build_fit_save_and_load(stays_flat, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "net.safetensors"
    x, y = rng.standard_normal((64, 12), np.float32), rng.integers(3, size=64)

    def cycle(i):
        net = ks.Network([12, 8 + i % 50, 3], ("relu", "tanh")[i % 2], "softmax", seed=i)
        optimizer = ks.Adam(0.01) if i % 3 else ks.SGD(0.05, momentum=0.5)
        history = net.fit(x, y, optimizer=optimizer, epochs=3, batch_size=16, validation=(x, y), progress=False)
        assert history.val_loss[-1] < history.val_loss[0]
        net.save(path)
        assert_array_equal(ks.load(path).predict(x), net.predict(x))

    stays_flat(cycle, 10_000, "10,000 cycles")
