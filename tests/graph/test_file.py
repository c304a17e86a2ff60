"""Model files and pickles: what is saved comes back, and anything else is refused."""

import copy
import errno
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import kestrel as ks
from kestrel.graph import compiler, file, integer
from kestrel.graph.model import MAX_NODES, Graph
from kestrel.graph.node import OPS
from kestrel.kernels import table

from .model_files import FIXTURE, every_op, opened, write

X = np.sin(np.arange(120, dtype=np.float64)).reshape(40, 3).astype(np.float32)
Y = np.arange(40) % 2


def fit(net, epochs, **options):
    return net.fit(X, Y, epochs=epochs, progress=False, **options).loss


def trained(optimizer=None):
    net = ks.Network([3, 4, 2], "elu", "softmax", seed=0, dropout=0.25)
    fit(net, 2, optimizer=optimizer or ks.AdamW(0.05, schedule=ks.CosineDecay(6)), batch_size=16, seed=2**63 + 1)
    return net


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_op_survives_a_round_trip(path):
    net, inputs = every_op(), {"x": X, "s": np.eye(2)}
    net.save(path)
    assert {node["op"] for node in opened(path)[0]["nodes"]} >= {
        name for name, op in OPS.items() if not op.internal
    } - integer.NAMES
    loaded = ks.load(path)
    np.testing.assert_equal(loaded.run(inputs), net.run(inputs))
    assert (list(loaded.inputs), list(loaded.outputs), loaded.summary()) == (["x", "s"], ["z", "a"], net.summary())


def reloaded(net, path):
    net.save(path)
    return ks.load(path)


@pytest.mark.parametrize(
    "clone", [reloaded, lambda net, _: pickle.loads(pickle.dumps(net)), lambda net, _: copy.deepcopy(net)]
)
@pytest.mark.parametrize(
    "optimizer", [None, ks.SGD(0.1), ks.SGD(0.1, 0.9, nesterov=True, clip_norm=0.1, schedule=ks.StepDecay(3))]
)
def test_a_resumed_run_gives_the_bits_of_an_unbroken_one(clone, optimizer, path):
    net = trained(optimizer)
    net.freeze(0)
    fit(net, 1, loss=ks.Huber(0.2))
    resumed = clone(net, path)
    assert fit(resumed, 3) == fit(net, 3)
    np.testing.assert_equal(resumed.get_weights(), net.get_weights())


def test_a_checkpoint_from_a_callback_resumes_the_same_run(path):
    net = trained()
    wanted = fit(net, 4, callback=lambda epoch, _: epoch == 1 and net.save(path))
    assert fit(ks.load(path), 3) == wanted[1:]


def test_a_checkpoint_resumes_on_another_instruction_set(path):
    net, before = ks.Network([3, 70, 2], output="softmax", seed=0, dropout=0.2), table.isa()
    fit(net, 2, optimizer=ks.Adam(0.01))
    net.save(path)
    weights, wanted = net.get_weights(), fit(net, 2)
    try:
        for isa in table.available():
            table.use(isa)
            loaded = ks.load(path)
            np.testing.assert_equal(loaded.get_weights(), weights)
            assert fit(loaded, 2) == pytest.approx(wanted, rel=1e-4)
    finally:
        table.use(before)


def test_without_a_checkpoint_only_the_weights_are_saved_as_plain_safetensors(path):
    net = trained()
    net.save(path, checkpoint=False)
    saved = {name: a for name, a in safetensors.numpy.load_file(path).items() if not name.startswith("constant/")}
    names = [f"parameter/dense{i}.{role}" for i in range(2) for role in ("weight", "bias")]
    np.testing.assert_equal(saved, dict(zip(names, net.get_weights(), strict=True)))


def test_a_custom_loss_must_be_given_again(path):
    net = ks.Network([3, 1], seed=0)
    fit(net, 1, loss=lambda z, t: abs(z - t))
    loaded = reloaded(net, path)
    with pytest.raises(ValueError, match="custom loss"):
        fit(loaded, 1)
    assert fit(loaded, 2, loss=lambda z, t: abs(z - t)) == fit(net, 2)


def test_a_checkpoint_of_format_version_1_predicts_and_resumes():
    net, tensors = ks.load(FIXTURE), safetensors.numpy.load_file(FIXTURE)
    h = X.astype(np.float64) @ tensors["parameter/dense0.weight"] + tensors["parameter/dense0.bias"]
    e = np.exp(np.where(h > 0, h, np.expm1(h)) @ tensors["parameter/dense1.weight"] + tensors["parameter/dense1.bias"])
    np.testing.assert_allclose(net.predict(X), e / e.sum(1, keepdims=True), rtol=1e-5)
    assert fit(net, 3) == pytest.approx([0.663486, 0.652389, 0.702239], rel=1e-4)


def test_every_truncation_is_refused(path):
    data = FIXTURE.read_bytes()
    path.write_bytes(data)
    for size in reversed(range(len(data))):
        os.truncate(path, size)
        with pytest.raises(ks.FormatError, match=r"cannot load .*model.safetensors: \w"):
            ks.load(path)


def test_a_change_to_any_byte_is_refused(path):
    data = FIXTURE.read_bytes()
    path.write_bytes(data)
    with path.open("r+b", buffering=0) as opened:
        for i, flip in enumerate(np.random.default_rng(0).integers(2, 256, len(data)).tolist()):
            for byte in (data[i] ^ 1, data[i] ^ flip, data[i]):
                opened.seek(i)
                opened.write(bytes([byte]))
                # Other white space in the header's padding says the same thing.
                if byte != data[i] and not (data[i] == ord(" ") and byte in b"\t\n\r"):
                    with pytest.raises(ks.FormatError):
                        ks.load(path)


SAVE_UNDER_A_LIMIT = """
import resource, signal, sys
import kestrel as ks
import safetensors.numpy
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    ks.Network([100, 100]).save(sys.argv[1])
except OSError as error:
    print(error)
    sys.exit(error.errno)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_while_saving_leaves_the_old_file(killed, path):
    path.write_bytes(FIXTURE.read_bytes())
    command = [sys.executable, "-B", "-c", SAVE_UNDER_A_LIMIT, path, "SIG_DFL" if killed else "SIG_IGN"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (-signal.SIGXFSZ if killed else errno.EFBIG), result.stderr
    assert path.read_bytes() == FIXTURE.read_bytes()
    if not killed:
        assert str(path) in result.stdout
        assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_saving_keeps_a_link_and_the_files_mode(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    trained().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert ks.load(path).layers == ["dense0", "dense1"]


def test_the_documented_checksum_is_the_one_checked(path):
    np.testing.assert_equal(ks.load(write(path, *opened(FIXTURE))).get_weights(), ks.load(FIXTURE).get_weights())


def test_a_newer_version_and_a_foreign_file_are_named(path):
    with pytest.raises(ks.FormatError, match=r"version 2, newer.*upgrade"):
        ks.load(write(path, *opened(FIXTURE), version="2"))
    safetensors.numpy.save_file({"weight": X}, path)
    with pytest.raises(ks.FormatError, match="no Kestrel graph"):
        ks.load(path)


def first(graph, op):
    return next(node for node in graph["nodes"] if node["op"] == op)


def add_output(graph, op, inputs, shape, dtype="float32", **attributes):
    graph["outputs"]["extra"] = len(graph["nodes"])
    graph["nodes"].append({"op": op, "inputs": inputs, "attributes": attributes, "shape": shape, "dtype": dtype})


def label_the_output(graph, classes):
    add_output(graph, "argmax", [graph["outputs"]["output"]], [{"batch": 1}, 1], "int32")
    graph.update(classes=classes, labelled=["extra"])


def label_a_constant(graph, tensors, index):
    tensors[f"constant/{len(graph['nodes'])}"] = np.int32([index])
    add_output(graph, "constant", [], [1], "int32")
    add_output(graph, "reshape", [graph["outputs"]["extra"]], [1, 1], "int32")
    graph["nodes"][-1]["attributes"] = {"shape": [1, 1]}
    graph.update(classes=["a", "b"], labelled=["extra"])


def pad_the_labels(graph, value):
    label_the_output(graph, ["a", "b"])
    shape = [{"batch": 1}, 2]
    add_output(graph, "pad", [graph["outputs"]["extra"]], shape, "int32", starts=[0, 0], steps=[1, 1], value=value)
    graph["nodes"][-1]["attributes"]["shape"] = shape


def widen(graph, width):
    shape = [width, {"batch": 1}, 3]
    add_output(graph, "broadcast", [0], shape)
    graph["nodes"][-1]["attributes"] = {"shape": shape}


INCONSISTENT = [
    (lambda g, t: first(g, "matmul").update(inputs=[len(g["nodes"]) - 1, 1]), "a cycle"),
    (lambda g, t: first(g, "matmul").update(inputs=[-1, 1]), "refers to node -1"),
    (lambda g, t: first(g, "matmul").update(inputs=[1, 1]), "cannot multiply"),
    (lambda g, t: first(g, "matmul").update(shape=[{"batch": 1}, 5]), r"claims float32 \(n, 5\)"),
    (lambda g, t: first(g, "softmax").update(op="eval"), "'eval' is unknown"),
    (lambda g, t: first(g, "softmax").update(op="noise"), "'noise' is unknown"),
    (lambda g, t: first(g, "softmax").update(dtype="float64"), "claims float64"),
    (lambda g, t: g["outputs"].clear(), "needs an input and an output"),
    (lambda g, t: g["parameters"].pop("dense0.bias"), "not among the network's parameters"),
    (lambda g, t: t.pop("parameter/dense0.bias"), "dense0.bias' is missing"),
    (lambda g, t: t.update({"parameter/dense0.bias": np.zeros(5, "f")}), r"has shape \(5,\)"),
    (lambda g, t: t.update({"parameter/dense0.bias": np.full(4, np.inf, "f")}), "must be finite"),
    (lambda g, t: add_output(g, "sum", [0], [1, 3], axis=0), "mixes the rows"),
    (lambda g, t: widen(g, 10**30), "elements"),
    (lambda g, t: widen(g, 2**27), "one row takes"),
    (lambda g, t: g["nodes"].extend([first(g, "softmax")] * MAX_NODES), "nodes.*limit"),
    (lambda g, t: add_output(g, "concatenate", [0] * 10**6, [{"batch": 1}, 3 * 10**6], axis=1), "edges.*limit"),
    (lambda g, t: g.update(classes=["x" * 10**5, *map(str, range(10**4))]), "labels.*limit"),
    (lambda g, t: label_the_output(g, ["only"]), "outside its 1 classes"),
    (lambda g, t: label_a_constant(g, t, 2), "outside its 2 classes"),
    (lambda g, t: label_a_constant(g, t, -1), "outside its 2 classes"),
    (lambda g, t: pad_the_labels(g, 2), "outside its 2 classes"),
    (lambda g, t: pad_the_labels(g, 0.5), "pads int32 with 0.5"),
    (lambda g, t: pad_the_labels(g, 2**31), "pads int32 with 2147483648"),
    (lambda g, t: pad_the_labels(g, float("nan")), "pads int32 with nan"),
]


@pytest.mark.parametrize(("spoil", "message"), INCONSISTENT)
def test_an_inconsistent_graph_is_refused_before_it_is_planned(spoil, message, path, monkeypatch):
    graph, training, tensors = opened(FIXTURE)
    spoil(graph, tensors)
    monkeypatch.setattr(compiler, "make_plan", lambda *_: pytest.fail("the graph reached the planner"))
    with pytest.raises(ks.FormatError, match=message):
        ks.load(write(path, graph, training, tensors))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run, t: run["optimizer"].update(kind="system"), "got 'system'"),
        (lambda run, t: run["optimizer"].update(learning_rate=-1), "learning_rate"),
        (lambda run, t: run.update(steps=2**64), "steps is too large"),
        (lambda run, t: run.update(batch_size=0), "batch_size"),
        (lambda run, t: t.pop("moment1/dense0.bias"), "is missing"),
        (lambda run, t: t.update({"moment2/dense0.bias": -np.ones(4, "f")}), "negative"),
    ],
)
def test_an_inconsistent_training_state_is_refused(spoil, message, path):
    graph, training, tensors = opened(FIXTURE)
    spoil(training["run"], tensors)
    with pytest.raises(ks.FormatError, match=f"training state.*{message}"):
        ks.load(write(path, graph, training, tensors))


def test_bad_attributes_and_inputs_of_every_op_are_refused(path):
    every_op().save(path)
    graph, training, tensors = opened(path)
    nonsense = [-7, 10**20, 1.5, float("nan"), "1", None, True, [9], [[0]], [0.0, 2.0, 1.0], {"batch": 2}]
    for node in {node["op"]: node for node in graph["nodes"] if node["inputs"]}.values():
        right = dict(node)
        changes = [{"inputs": []}, {"inputs": node["inputs"] * 2}, {"attributes": node["attributes"] | {"more": 1}}]
        for name in node["attributes"]:
            wrong = nonsense[4:] if name in ("value", "epsilon", "scale") else nonsense  # those take real numbers
            changes += [{"attributes": node["attributes"] | {name: value}} for value in wrong]
            changes += [{"attributes": {key: value for key, value in node["attributes"].items() if key != name}}]
        for change in changes:
            node.update(right | change)
            if node["op"] == "slice" and node["attributes"].get("count") == 1:
                continue  # a single element has no step
            with pytest.raises(ks.FormatError, match=r"node \d+ of its graph is inconsistent"):
                ks.load(write(path, graph, training, tensors))
        node.update(right)


def test_class_labels_are_saved_and_used_in_training(path):
    graph, training, tensors = opened(FIXTURE)
    label_the_output(graph, ["cat", "dog"])
    net, plain = reloaded(ks.load(write(path, graph, training, tensors)), path), ks.load(FIXTURE)
    np.testing.assert_array_equal(net.predict(X)[1].ravel(), net.classes[plain.predict(X).argmax(1)])
    history = net.fit(X, net.classes[Y], class_weight={"dog": 3}, epochs=2, progress=False)
    assert history.loss == fit(plain, 2, class_weight=[1, 3])


def test_crossed_bounds_of_an_integer_layer_are_refused(path):
    ks.quantize(ks.Network([3, 2], seed=0), X).save(path)
    graph, training, tensors = opened(path)
    first(graph, "integer_matmul")["attributes"].update(low=9, high=8)
    with pytest.raises(ks.FormatError, match="lower bound, 9, is above"):
        ks.load(write(path, graph, training, tensors))


def test_integer_layers_do_not_copy_shared_weights_without_limit(path):
    ks.quantize(ks.Network([512, 512], seed=0), np.eye(512)[:9]).save(path)
    graph, training, tensors = opened(path)
    layer, last = first(graph, "integer_matmul"), first(graph, "dequantize")
    source = last["inputs"][0]
    for _ in range(2000):
        graph["nodes"].append(layer | {"inputs": [source, *layer["inputs"][1:]]})
        source = len(graph["nodes"]) - 1
    add_output(graph, "dequantize", [source], last["shape"], **last["attributes"])
    with pytest.raises(ks.FormatError, match=r"integer layers share.*limit"):
        ks.load(write(path, graph, training, tensors))


def test_a_graph_that_could_not_be_loaded_is_not_saved(path, monkeypatch):
    monkeypatch.setattr(file, "MAX_EDGES", 3)
    with pytest.raises(ValueError, match="edges"):
        trained().save(path)
    assert not path.exists()


def test_a_graph_at_the_node_limit_loads(path):
    x = y = ks.Input(2)
    for _ in range(MAX_NODES - 1):
        y = y + x
    file.write(file.encode(Graph({"x": x}, {"y": y}, {}), [], {"frozen": [], "losses": {}, "run": None}, {}), path)
    np.testing.assert_array_equal(ks.load(path).predict([1, 2]), [MAX_NODES, 2 * MAX_NODES])


def test_saving_and_loading_take_a_few_copies_of_the_weights_at_most(path):
    net = ks.Network([1000, 1000])
    for work in (lambda: net.save(path), lambda: ks.load(path)):
        tracemalloc.start()
        try:
            work()
            assert tracemalloc.get_traced_memory()[1] < 5 * 4_000_000
        finally:
            tracemalloc.stop()
