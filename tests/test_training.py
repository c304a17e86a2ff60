"""What fit, trainer and evaluate promise."""

import itertools
import signal
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import kestrel as ks
from kestrel import training

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 4)).astype(np.float32)
LABELS = X[:, :3].argmax(1)
REAL = X[:, :3] * 2 + 1


def classifier(**options):
    return ks.Network([4, 8, 3], output="softmax", seed=0, **options)


def fit(net, x=X, y=LABELS, **options):
    return net.fit(x, y, progress=False, **options)


def bits(net):
    return b"".join(w.tobytes() for w in net.get_weights())


def test_continuing_gives_the_bits_of_one_fit():
    optimizer = ks.Adam(0.01, schedule=ks.CosineDecay(6))
    whole, parts = classifier(dropout=0.3), classifier(dropout=0.3)
    wanted = fit(whole, optimizer=optimizer, epochs=6, batch_size=16, seed=5).loss
    got = fit(parts, optimizer=optimizer, epochs=2, batch_size=16, seed=5).loss
    got += fit(parts, epochs=1, validation=(X, LABELS)).loss
    got += fit(parts, optimizer=optimizer, epochs=3, seed=5, callback=lambda *_: None).loss
    assert got == wanted
    assert bits(parts) == bits(whole)
    with pytest.raises(ValueError, match="has run out"):
        fit(parts)


def test_a_new_optimizer_starts_with_no_moments():
    net, fresh = classifier(), classifier()
    fit(net, optimizer=ks.Adam(0.01))
    fresh.set_weights(net.get_weights())
    assert fit(net, optimizer=ks.Adam(0.01), seed=1).loss == fit(fresh, optimizer=ks.Adam(0.01), seed=1).loss


def test_the_seed_decides_the_shuffle():
    first, again, other = (fit(classifier(), batch_size=8, seed=seed).loss for seed in (1, 1, 2))
    assert first == again != other


def orders(count, epochs):
    """Each epoch's order of rows: with one-hot inputs, each weight shows how long ago its row came."""
    net = ks.Network.from_graph(x := ks.Input(count), ks.Dense(1, bias=False)(x))
    zeros, found = [np.zeros((count, 1))], []

    def read(epoch, history):
        found.append(np.argsort(net.get_weights()[0].ravel()))
        net.set_weights(zeros)

    # The gradient is 1 for the row in hand, and weight decay then shrinks the step that it made at each later step.
    net.set_weights(zeros)
    optimizer = ks.SGD(1.0, weight_decay=1 / count)
    fit(
        net,
        np.eye(count),
        np.zeros(count),
        loss=lambda z, t: -z,
        optimizer=optimizer,
        batch_size=1,
        epochs=epochs,
        callback=read,
    )
    return np.array(found)


def assert_uniform(counts):
    """Pearson's statistic lies within five standard deviations of its mean."""
    counts = np.asarray(counts, float)
    assert ((counts - counts.mean()) ** 2).sum() / counts.mean() < counts.size + 5 * (2 * counts.size) ** 0.5


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_order_of_a_tiny_data_set_is_as_likely(count):
    seen = Counter(map(tuple, orders(count, 6000).tolist()))
    assert_uniform([seen[order] for order in itertools.permutations(range(count))])


@pytest.mark.parametrize("count", [16, 17, 64, 300])
def test_places_and_neighbours_in_the_shuffle_are_uniform(count):
    found = orders(count, 2000)
    assert_uniform(np.bincount((found + count * np.arange(count)).ravel(), minlength=count**2))
    assert_uniform(np.bincount(np.diff(found).ravel() % count)[1:])


@pytest.mark.parametrize(("count", "batch_size"), [(2, 1), (17, 4), (256, 100), (257, 65), (5000, 130)])
def test_an_epoch_takes_each_row_once_with_its_own_target(count, batch_size):
    net = ks.Network.from_graph(x := ks.Input(count), ks.Dense(1, bias=False)(x))
    net.set_weights([np.zeros((count, 1))])
    y = np.arange(1, count + 1)
    options = {"optimizer": ks.SGD(1.0), "batch_size": batch_size, "epochs": 1}
    fit(net, np.eye(count, dtype=np.uint8), y, loss=lambda z, t: -(z * t).sum(), **options)
    np.testing.assert_array_equal(net.get_weights()[0].ravel(), y)


def test_dropout_drops_its_share_only_while_training():
    net = ks.Network.from_graph(x := ks.Input(4000), ks.Dense(1, bias=False)(ks.Dropout(0.25)(x)))
    step, ones, masks = net.trainer(loss=lambda z, t: -z, optimizer=ks.SGD(1.0)), np.ones(4000), []
    for _ in range(2):
        net.set_weights([np.zeros((4000, 1))])
        step(ones, [0])
        masks.append(net.get_weights()[0].ravel())
        np.testing.assert_allclose(np.unique(masks[-1]), [0, 4 / 3])
        assert np.mean(masks[-1] == 0) == pytest.approx(0.25, abs=0.03)
    assert abs(np.corrcoef(masks)[0, 1]) < 0.06
    assert net.predict(ones)[0] == pytest.approx(masks[-1].sum(), rel=1e-4)
    assert net.evaluate(ones, [0]).loss == pytest.approx(-masks[-1].sum(), rel=1e-4)


def test_frozen_layers_keep_their_bits_until_unfrozen():
    net = classifier()
    before = net.get_weights()
    net.freeze("dense0")
    fit(net)
    assert [np.array_equal(a, b) for a, b in zip(before, net.get_weights(), strict=True)] == [True, True, False, False]
    net.unfreeze()
    fit(net)
    assert not np.array_equal(before[0], net.get_weights()[0])
    net.freeze()
    with pytest.raises(ValueError, match="nothing to train"):
        fit(net)


def test_finite_differences_train_as_backprop_does(isa):
    nets = [ks.Network([4, 70, 3], "tanh", "softmax", seed=0, dropout=0.2) for _ in range(2)]
    optimizer = ks.SGD(0.2, 0.5, clip_norm=1.0)
    wanted = fit(nets[0], optimizer=optimizer, epochs=2).loss
    assert fit(nets[1], optimizer=optimizer, epochs=2, gradient="finite_difference").loss == pytest.approx(wanted, 1e-3)
    before = bits(nets[0])
    for a, b in zip(
        *(nets[0].gradients(X, LABELS, gradient=g) for g in ("backprop", "finite_difference")), strict=True
    ):
        np.testing.assert_allclose(a, b, atol=2e-4)
    assert bits(nets[0]) == before


def test_epochs_do_not_return_to_python():
    net, calls = ks.Network([4, 3], seed=0), []
    fit(net, X[:4], REAL[:4], epochs=1, restore_best=True)
    sys.setprofile(lambda *event: calls.append(None))
    try:
        history = fit(net, X[:4], REAL[:4], epochs=100_000, restore_best=True)
    finally:
        sys.setprofile(None)
    assert len(history.loss) == 100_000
    assert len(calls) < 10_000


def test_validation_figures_are_those_of_evaluate():
    net, seen, held_out = classifier(dropout=0.5), [], (X[:20] + 0.1, LABELS[:20], np.arange(20))

    def record(epoch, history):
        seen.append(net.evaluate(*held_out[:2], sample_weight=held_out[2]))

    history = fit(net, epochs=3, validation=held_out, class_weight=[1, 2, 3], callback=record)
    assert list(zip(history.val_loss, history.val_accuracy, strict=True)) == seen


@pytest.mark.parametrize("restore_best", [False, True])
def test_patience_stops_that_many_epochs_after_the_best(restore_best):
    net, held_out = ks.Network([4, 3], seed=0), (X, REAL / 2)
    options = {"validation": held_out, "patience": 3, "restore_best": restore_best}
    history = fit(net, y=REAL, optimizer=ks.SGD(0.05), epochs=500, **options)
    assert history.stopped_early
    assert history.val_accuracy == []
    assert 1 < history.best_epoch == np.argmin(history.val_loss) + 1 == len(history.loss) - 3
    assert net.evaluate(*held_out).loss == (min(history.val_loss) if restore_best else history.val_loss[-1])


def test_with_no_validation_the_best_goes_by_the_training_cost_and_may_be_the_start():
    net = ks.Network([4, 3], seed=0)
    before = bits(net)
    assert fit(net, y=REAL, optimizer=ks.SGD(10.0), epochs=3, restore_best=True).best_epoch == 0
    assert bits(net) == before
    costs = []
    options = {"restore_best": True, "callback": lambda *_: costs.append(net.evaluate(X, REAL).loss)}
    fit(net, y=REAL, optimizer=ks.Adam(0.5), epochs=20, **options)
    assert net.evaluate(X, REAL).loss == min(costs) < costs[-1]


def test_a_callback_sees_each_epoch_and_stops_by_returning_true():
    seen = []
    history = fit(classifier(), callback=lambda epoch, h: seen.append((epoch, len(h.loss))) or epoch == 3)
    assert seen == [(1, 1), (2, 2), (3, 3)]
    assert history.stopped_early
    assert not fit(classifier(), callback=lambda *_: 1.5).stopped_early


def test_a_callback_cannot_fit_again_and_its_error_leaves_a_usable_network():
    net = classifier()
    with pytest.raises(RuntimeError, match="middle of fit"):
        fit(net, callback=lambda *_: fit(net))
    assert len(fit(net).loss) == 10


def test_the_progress_bar_is_drawn_only_when_wanted(capsys):
    fit(classifier())
    assert capsys.readouterr() == ("", "")
    classifier().fit(X, LABELS, epochs=3, validation=(X, LABELS))
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("100%", "3.0/3", "loss=", "val_accuracy="))
    assert classifier().fit(X, LABELS, epochs=0).loss == []


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_a_memory_map_is_not_copied_whole(dtype, tmp_path):
    values = np.random.default_rng(0).integers(0, 4, (20_000, 100), np.uint8)
    np.save(tmp_path / "x.npy", values.astype(dtype))
    x, y = np.load(tmp_path / "x.npy", mmap_mode="r"), values[:, 0]
    net, plain = (ks.Network([100, 4], output="softmax", seed=0) for _ in range(2))
    fit(plain, values.astype(np.float32), y, epochs=1)
    tracemalloc.start()
    try:
        fit(net, x, y, epochs=1, validation=(x, y))
        net.evaluate(x, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert bits(net) == bits(plain)


def changed(array, index, value):
    array = np.array(array, np.float64)
    array[index] = value
    return array


BAD = [
    ({"x": X[:, :3]}, ValueError, r"x has shape \(50, 3\).*expects \(n, 4\)"),
    ({"x": X[:0], "y": LABELS[:0]}, ValueError, "x has no rows"),
    ({"x": changed(X, (49, 2), np.nan)}, ValueError, r"x\[49, 2\] is nan.*finite"),
    ({"x": changed(X, (7, 0), 1e39)}, ValueError, r"x\[7, 0\] is 1e\+39.*finite in float32"),
    ({"x": X.astype(str)}, TypeError, "x must hold real numbers"),
    ({"x": {"image": X}}, ValueError, r"x has the keys \['image'\].*\['input'\]"),
    ({"y": None}, TypeError, "y must hold real numbers"),
    ({"y": LABELS[:49]}, ValueError, r"y has shape \(49,\).*50 rows"),
    ({"y": changed(LABELS, 5, 3)}, ValueError, r"y\[5\] is 3.*from 0 to 2"),
    ({"y": changed(LABELS, 5, -1)}, ValueError, r"y\[5\] is -1.*from 0 to 2"),
    ({"y": changed(LABELS, 5, 0.5)}, ValueError, r"y\[5\] is 0.5.*whole number"),
    ({"y": changed(np.eye(3)[LABELS], 9, 0)}, ValueError, r"y\[9\] sums to 0.*sum to 1"),
    ({"y": changed(np.eye(3)[LABELS], (9, 1), 2)}, ValueError, r"y\[9, 1\] is 2.*from 0 to 1"),
    ({"y": np.zeros((50, 2))}, ValueError, r"y has shape \(50, 2\).*\(n, 3\)"),
    ({"y": {"other": LABELS}}, ValueError, "'output'; got 'other'"),
    ({"loss": "hinge"}, ValueError, "loss must be one of 'mse'.*got 'hinge'"),
    ({"loss": "binary_cross_entropy"}, ValueError, "use loss='cross_entropy'"),
    ({"loss": lambda z, t: 1.0}, TypeError, "must return an expression.*got float"),
    ({"loss": lambda z, t: ks.Dense(1)(z)}, ValueError, "not part of the network"),
    ({"loss": lambda z, t: z - t}, ValueError, r"y has shape \(50,\).*3 values a row"),
    ({"loss": lambda z, t: z.sum(), "sample_weight": np.ones(50)}, ValueError, "a cost for each row"),
    ({"sample_weight": np.ones(3)}, ValueError, r"sample_weight has shape \(3,\).*50 rows"),
    ({"sample_weight": changed(np.ones(50), 4, -1)}, ValueError, r"sample_weight\[4\] is -1.*negative"),
    ({"class_weight": [1, 2]}, ValueError, "for 2 classes.*has 3"),
    ({"class_weight": []}, ValueError, "for 0 classes.*has 3"),
    ({"class_weight": {3: 1}}, ValueError, r"labels \[3\].*\[0, 1, 2\]"),
    ({"class_weight": "balanced"}, TypeError, "class_weight must be.*got 'balanced'"),
    ({"class_weight": [1, -1, 1]}, ValueError, "class weight must be at least 0.*got -1"),
    ({"validation": X}, TypeError, r"validation must be \(x, y\)"),
    ({"validation": (X[:, :2], LABELS)}, ValueError, r"validation x has shape \(50, 2\)"),
    ({"validation": ({"image": X}, LABELS)}, ValueError, "validation x has the keys"),
    ({"validation": (X, changed(LABELS, 1, 7))}, ValueError, r"validation y\[1\] is 7"),
    ({"epochs": -1}, ValueError, "epochs must be at least 0, got -1"),
    ({"epochs": 1.5}, TypeError, "epochs must be a whole number, got 1.5"),
    ({"batch_size": 0}, ValueError, "batch_size must be at least 1, got 0"),
    ({"patience": 0}, ValueError, "patience must be at least 1, got 0"),
    ({"seed": -1}, ValueError, "seed must be at least 0, got -1"),
    ({"gradient": "numeric"}, ValueError, "'finite_difference'; got 'numeric'"),
    ({"optimizer": "adam"}, TypeError, "optimizer must be.*got 'adam'"),
    ({"callback": 3}, TypeError, "callback must be a function.*got 3"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD)
def test_bad_input_is_named_and_changes_nothing(options, error, message):
    net, untouched = classifier(), classifier()
    fit(net, epochs=1)
    with pytest.raises(error, match=message):
        fit(net, **{"optimizer": ks.SGD(), "batch_size": 7, "seed": 9, "shuffle": False} | options)
    fit(net, epochs=1)
    fit(untouched, epochs=2)
    assert bits(net) == bits(untouched)


def test_flat_targets_match_one_output_and_never_broadcast():
    net = ks.Network([4, 1], seed=0)
    wanted = np.mean((net.predict(X)[:, 0] - REAL[:, 0]) ** 2)
    assert net.evaluate(X, REAL[:, 0]).loss == net.evaluate(X, REAL[:, :1]).loss == pytest.approx(wanted)
    for y in (REAL[:, 0], REAL[:, :1], REAL[0], 1.0):
        with pytest.raises(ValueError, match="y has shape"):
            fit(ks.Network([4, 3]), y=y)


@pytest.mark.parametrize("gradient", ["backprop", "finite_difference"])
@pytest.mark.parametrize("optimizer", [ks.SGD(50.0), ks.SGD(1e29, 0.9), ks.Adam(1e29), ks.SGD(1e29, clip_norm=1.0)])
def test_divergence_says_when_and_leaves_finite_weights(optimizer, gradient, isa):
    net = ks.Network([4, 8, 3], "leaky_relu", seed=0)
    with pytest.raises(ks.DivergenceError, match=r"in epoch \d+, at batch \d+.*lower learning rate"):
        fit(net, y=REAL, optimizer=optimizer, epochs=200, gradient=gradient)
    assert all(np.isfinite(w).all() for w in net.get_weights())
    net.set_weights(classifier().get_weights())
    assert np.isfinite(fit(net, y=REAL, optimizer=ks.Adam()).loss).all()


def test_a_gradient_that_overflows_leaves_finite_weights(isa):
    net = ks.Network([1, 1])
    net.set_weights([[[0]], [0]])
    with pytest.raises(ks.DivergenceError, match=r"epoch 1, at batch 1: an update overflowed"):
        fit(net, [[1e30]], [1e15], optimizer=ks.SGD(1.0))
    assert all(np.isfinite(w).all() for w in net.get_weights())


def interrupt(work, caller):
    """Run `work`, which would not end by itself, until the native loop under `caller` has heeded some signals.

    How soon it heeds them is for tests/graph/test_bands.py and the benchmark.
    """
    heeded = itertools.count(1)

    def handler(_, frame):
        if frame.f_code is caller.__code__ and next(heeded) == 4:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
@pytest.mark.parametrize(
    ("width", "rows", "options"),
    [
        (2, 4, {}),
        (64, 2000, {"batch_size": 32, "restore_best": True}),
        (1500, 16_000, {"batch_size": 16_000}),
        (64, 32, {"gradient": "finite_difference"}),
        (1500, 2000, {"batch_size": 2000, "gradient": "finite_difference"}),
    ],
)
def test_ctrl_c_stops_training_and_leaves_a_usable_network(width, rows, options):
    net = ks.Network([width, width, 1], "tanh", seed=0)
    x, y, before = np.broadcast_to(np.float32(0.01), (rows, width)), np.ones(rows), bits(net)
    # At a rate of zero any change to the weights is a nudge that was not put back.
    interrupt(lambda: fit(net, x, y, optimizer=ks.SGD(0.0), epochs=10**12, **options), training._run_epochs)
    assert bits(net) == before
    assert np.isfinite(fit(net, x[:4], y[:4], epochs=1).loss[0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_ctrl_c_stops_evaluate_and_leaves_a_usable_network():
    net, rows = ks.Network([1, 1000, 1000, 1], seed=0), np.broadcast_to(np.float32(1), (2_000_000, 1))
    cost = net.evaluate(rows[:4], rows[:4]).loss
    interrupt(lambda: net.evaluate(rows, rows), training.evaluate)
    assert net.evaluate(rows[:4], rows[:4]).loss == cost


@pytest.mark.parametrize("inputs", [1, 2, 9])
@pytest.mark.parametrize("outputs", [1, 2, 3, 4, 5, 17])
def test_a_step_of_a_thin_layer_on_a_long_batch_follows_the_float64_gradient(isa, inputs, outputs):
    rng = np.random.default_rng(0)
    for rows in (100, 512, 1100):
        net = ks.Network([inputs, outputs], seed=0)
        x, y = rng.normal(size=(rows, inputs)), rng.normal(size=(rows, outputs))
        w, b = net.get_weights()
        net.trainer(loss="mse", optimizer=ks.SGD(1.0), batch_size=rows)(x, y)
        np.testing.assert_allclose(net.get_weights()[0], w - 2 * x.T @ (x @ w + b - y) / y.size, atol=1e-5)


def test_a_trainer_takes_one_row_a_short_batch_and_negative_weights():
    net = classifier()
    step = net.trainer(optimizer=ks.SGD(0.1), batch_size=8, weighted=True)
    cost = net.evaluate(X[0], LABELS[0]).loss
    assert step(X[0], LABELS[0], -1.0) == pytest.approx(-cost)
    assert net.evaluate(X[0], LABELS[0]).loss > cost
    cost = net.evaluate(X[:5], LABELS[:5]).loss
    assert step(X[:5], LABELS[:5], np.ones(5)) == pytest.approx(cost)


def test_a_trainer_takes_dicts_in_any_order():
    a, b = ks.Input(4, "a"), ks.Input(4, "b")
    net = ks.Network.from_graph([a, b], {"p": ks.Dense(3)(a), "q": ks.Dense(3)(a - b)}, seed=0)
    step, x, y = net.trainer(batch_size=50, weighted=True), {"b": X, "a": X[::-1]}, {"q": REAL, "p": -REAL}
    cost = net.evaluate(x, y, sample_weight=LABELS).loss
    assert step(x, y, LABELS) == pytest.approx(cost)
    for arguments, message in [
        (({"a": X, "c": X}, y, LABELS), "x has the keys"),
        ((x, REAL, LABELS), "y must be a dict"),
        ((x, y), "weighted=True"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            step(*arguments)


def test_a_trainer_refuses_a_bad_batch_and_goes_on():
    net = classifier()
    step, before = net.trainer(batch_size=8), bits(net)
    for arguments, message in [
        ((X[:9], LABELS[:9]), "9 rows.*at most 8"),
        ((X[:2], [0, 3]), r"y\[1\] is 3"),
        ((X[:2] * np.inf, [0, 1]), r"x\[0, 0\] is inf"),
        ((X[:2], [0, 1], [1, 1]), "weighted=True"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            step(*arguments)
    assert bits(net) == before
    assert step(X[:8], LABELS[:8]) > step(X[:8], LABELS[:8])


def test_the_history_plots_each_curve(tmp_path):
    pytest.importorskip("matplotlib")
    history = fit(classifier(), epochs=4, validation=(X, LABELS))
    figure = history.plot(tmp_path / "curves.png")
    curves = [list(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    assert curves == [history.loss, history.val_loss, history.val_accuracy]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert repr(history).startswith("History(4 epochs, loss=")


def test_plotting_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        ks.History().plot()
