"""Batches, free dimensions, trainable layers, side files and refusals, on small hand-written ONNX files."""

import re
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks

onnx = pytest.importorskip("onnx")

GENERATOR = np.random.default_rng(0)
W, B = GENERATOR.standard_normal((4, 3)), GENERATOR.standard_normal(3)
LAYER = "(float[n,4] x) => (float[n,3] y) { y = Gemm(x, w, b) }"


def ops(net):
    return [node.op for node in net._model.graph.nodes if node.inputs]


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
def test_softmax_takes_its_axis_as_its_opset_says(written, agrees, opset):
    path = written("(float[n,2,3] x) => (float[n,2,3] y) { y = Softmax<axis=1>(x) }", opset)
    agrees(ks.load(path), path, (5, 2, 3))


def test_old_opsets_give_as_attributes_what_new_ones_give_as_inputs(written, agrees):
    path = written(
        """(float[n,6] x) => (float[n] y) {
            a, b = Split<axis=1, split=[2, 4]>(x)
            c = Slice<starts=[1], ends=[3], axes=[1]>(b)
            d = Clip<min=-0.5, max=0.25>(c)
            e = Add(a, d)
            f = Unsqueeze<axes=[1]>(e)
            g = ReduceSum<axes=[2], keepdims=0>(f)
            y = Squeeze<axes=[1]>(g) }""",
        opset=9,
    )
    agrees(ks.load(path), path, (5, 6))


def test_shape_arithmetic_carries_the_batch(written, agrees):
    path = written(
        """(float[n,2,4] x) => (float[n,6] y) {
            s = Shape(x)
            rows = Gather(s, zero)
            same = Abs(rows)
            twice = Mul(same, two)
            flat = Concat<axis=0>(twice, rest)
            a = Reshape(x, flat)
            p = MatMul(a, w)
            again = Div(twice, two)
            back = Concat<axis=0>(again, rest)
            y = Reshape(p, back) }""",
        zero=[0],
        two=[2],
        rest=[-1],
        w=W,
    )
    agrees(ks.load(path), path, (7, 2, 4))


@pytest.mark.parametrize("indices", [2, [3, 0, 1, 2, 2, -1], [[0, 2], [5, 3]], [5, 3, 1]])
def test_gather_takes_constant_indices_in_any_order(written, agrees, indices):
    path = written("(float[n,6,2] x) => (y) { y = Gather<axis=1>(x, i) }", i=indices)
    agrees(ks.load(path), path, (3, 6, 2))


ROW_BY_ROW = {
    "literal 1": ("float[1,4] x", "a = Reshape(x, cube) c = Relu(a) y = Reshape(c, row)"),
    "joined to a constant": ("float[1,4] x", "y = Concat<axis=1>(x, one_row)"),
    "batch axis dropped and restored": ("float[1,4] x", "a = Squeeze(x) c = MatMul(a, w) y = Reshape(c, row)"),
    "vector": ("float[4] x", "a = MatMul(x, w) c = Add(b, a) y = Softmax<axis=0>(c)"),
    "vector on the right": ("float[3] x", "y = MatMul(w, x)"),
    "vector to a number": ("float[4] x", "a = Concat<axis=0>(x, b) y = ReduceMean<keepdims=0>(a)"),
    "vector to a matrix": ("float[3] x", "a = Mul(w, x) c = Transpose(a) y = Gather(c, row)"),
}


@pytest.mark.parametrize(("given", "body"), ROW_BY_ROW.values(), ids=ROW_BY_ROW)
def test_file_for_one_row_takes_any_batch(written, runtime, agrees, given, body):
    path = written(f"({given}) => (y) {{ {body} }}", w=W, b=B, cube=[1, 2, 2], row=[1, -1], one_row=B[None])
    net, oracle = ks.load(path), runtime(path)
    x = GENERATOR.standard_normal((5, net.inputs["x"][1]), np.float32)
    rows, join = (x[:, None], np.concatenate) if "[1," in given else (x, np.stack)
    agrees(net, path, rows[0].shape)
    np.testing.assert_allclose(net.predict(x), join([oracle({"x": row})["y"] for row in rows]), atol=1e-5, strict=True)


@pytest.mark.parametrize("body", ["y = Softmax<axis=0>(x)", "y = ReduceMean(x)", "y = Squeeze(x)"])
def test_rows_that_depend_on_each_other_run_only_at_a_fixed_shape(written, agrees, body):
    path = written(f"(float[1,4] x) => (y) {{ {body} }}")
    assert ks.load(path).inputs == {"x": (1, 4)}
    agrees(ks.load(path), path, (1, 4))
    path = written(f"(float[n,4] x) => (y) {{ {body} }}")
    with pytest.raises(ks.FormatError, match=re.escape("dims={'n': ...}")):
        ks.load(path)
    agrees(ks.load(path, dims={"n": 3}), path, (3, 4))


def test_other_free_dimensions_are_asked_for_by_name(written, agrees):
    path = written("(float[n,time,?] x) => (y) { y = MatMul(x, w) }", w=W)
    with pytest.raises(ks.FormatError, match=re.escape("dims={'time': ..., 'x[2]': ...}")):
        ks.load(path)
    with pytest.raises(ValueError, match=r"'tim'.*free dimensions are"):
        ks.load(path, dims={"tim": 2})
    with pytest.raises(ValueError, match="at least 1"):
        ks.load(path, dims={"time": 0})
    agrees(ks.load(path, dims={"time": 2, "x[2]": 4}), path, (5, 2, 4))


def test_batch_may_lie_on_another_axis(written, agrees):
    path = written("(float[4,n] x) => (y) { y = MatMul(w, x) }", w=W.T)
    net = ks.load(path)
    assert (net.inputs, net.layers) == ({"x": (4, None)}, ["dense0"])
    agrees(net, path, (4, 7))


def test_gemm_and_batch_normalisation_become_one_trainable_layer(written, agrees):
    path = written(
        """(float[n,4] x) => (y) {
            a = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)
            y = BatchNormalization(a, b, b, b, variance) }""",
        w=W.T,
        b=B,
        variance=B * B,
    )
    net = ks.load(path)
    assert ops(net) == ["matmul", "add"]
    assert [w.shape for w in net.get_weights()] == [(4, 3), (3,)]
    agrees(net, path, (5, 4))


def test_a_weight_that_is_used_twice_stays_tied(written):
    path = written("(float[n,3] x) => (y) { a = Gemm<transB=1>(x, w, b) y = Gemm<transB=1>(a, w, b) }", w=W[:3], b=B)
    assert [w.shape for w in ks.load(path).get_weights()] == [(3, 3), (3,)]


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        ("m = Mul(x, s) y = Mul(m, half)", True),
        ("m = Mul(half, s) y = Mul(x, m)", True),
        ("m = Mul(x, half) y = Mul(m, s)", True),
        ("m = Add(x, half) y = Mul(m, s)", False),
        ("m = Add(s, half) y = Mul(m, x)", False),
    ],
)
def test_spelled_out_gelu_is_recognised_and_its_neighbours_are_not(written, agrees, tail, fused):
    text = f"(float[n,4] x) => (y) {{ u = Div(x, root) e = Erf(u) s = Add(e, one) {tail} }}"
    path = written(text, root=2**0.5, one=1.0, half=0.5)
    assert (ops(ks.load(path)) == ["gelu"]) == fused
    agrees(ks.load(path), path, (5, 4))


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


@pytest.mark.parametrize(
    ("body", "opset", "wanted"),
    [
        ("p = Sigmoid(x)", 17, log_sigmoid),
        ("s = Sigmoid(x) p = Gather<axis=1>(s, first)", 17, lambda x: log_sigmoid(x[:, 0])),
        ("s = Sigmoid(x) p = Sub(one, s)", 17, lambda x: log_sigmoid(-x)),
        ("e = Exp(x) p = Add(e, one)", 17, lambda x: np.logaddexp(0, x)),
        ("e = Exp(x) p = Add(tall, e)", 17, lambda x: np.logaddexp(0, x)[None]),
        ("p = Softmax(x)", 17, lambda x: log_softmax(x, 2)),
        ("p = Softmax<axis=1>(x)", 17, lambda x: log_softmax(x, 1)),
        ("p = Softmax<axis=1>(x)", 11, lambda x: log_softmax(x, (1, 2))),
    ],
)
def test_logarithms_of_probabilities_are_accurate_far_from_zero(written, body, opset, wanted):
    text = f"(float[n,2,3] x) => (y) {{ {body} y = Log(p) }}"
    net = ks.load(written(text, opset, one=1.0, tall=np.ones((1, 1, 1, 1)), first=0))
    x = np.array([[[-500, -95, -20], [20, 95, 500]]], float)
    atol = 1e-7 if "Softmax" in body else 1e-37
    np.testing.assert_allclose(net.predict(x), wanted(x), rtol=1e-6, atol=atol)


def test_imported_perceptron_has_the_plan_of_one_built_by_hand(tmp_path):
    net = ks.Network([8, 16, 16, 2], activation="silu", output="softmax", seed=0)
    ks.export_onnx(net, tmp_path / "model.onnx")
    assert str(ks.load(tmp_path / "model.onnx")._model.plan) == str(net._model.plan)


def test_one_error_lists_every_unsupported_node_and_attribute(written):
    path = written(
        """(float[n,4] x, int64[n] i) => (y, z, t) {
            [first] a = Sin(x)
            [second] b = Relu<slope=2.0>(a)
            [third] c = Gelu<approximate="cubic">(b)
            [fourth] y = com.example.Relu(c)
            [fifth] z = Cast<to=11>(x)
            k = ArgMax<axis=1>(x)
            [sixth] t = Gather<axis=1>(x, k) }"""
    )
    with pytest.raises(ks.FormatError) as caught:
        ks.load(path)
    words = ["'i' holds int64", "Sin 'first'", "slope", "'cubic'", "com.example.Relu", "float64", "Gather 'sixth'"]
    for line, word in zip(str(caught.value).splitlines()[1:], words, strict=True):
        assert word in line


@pytest.mark.parametrize(
    ("body", "tensors", "cause"),
    [
        ("c = ConstantOfShape(s) y = Add(x, c)", {"s": [2**20, 2**20, 1, 4]}, "limit"),
        ("c = Range(a, z, d) y = Gather<axis=1>(x, c)", {"a": 0, "z": 2**40, "d": 1}, "limit"),
        ("c = Add(p, q) y = Add(x, c)", {"p": np.ones((2**14, 1, 1, 1)), "q": np.ones((2**14, 1, 1))}, "limit"),
        ("n = Shape(x) c = Expand(n, s) y = Reshape(x, c)", {"s": [2**20, 2]}, "limit"),
        ("y = Expand(x, s)", {"s": [2**30, 1, 1]}, "elements"),
        ("y = Gather<axis=1>(x, i)", {"i": [4]}, "within axis 1"),
        ("y = MatMul(x, w)", {"w": W * np.nan}, "not finite"),
        ("y = MatMul(x, w)", {"w": W.T}, "cannot multiply"),
        ("y = Relu(z) z = Relu(y)", {}, "a cycle"),
        ("y = Relu(x) y = Tanh(x)", {}, "made twice"),
        ("z = Relu(x)", {}, "no node makes it"),
        ("y = MatMul(x)", {}, r"MatMul 'y': its inputs or attributes are not those of its op \(missing 1"),
        ("y = Softmax<axis=0.5>(x)", {}, "Softmax 'y': a field is missing or has the wrong form"),
        ("y = ReduceMax<axes=[1], keepdims=2>(x)", {}, "keepdims=2 is not supported"),
        ("e = Expand(x, s) p = SplitToSequence(e) y = SequenceAt(p, i)", {"s": [2**25, 1, 1], "i": 0}, "limit"),
        ("c = Tile(t, s) k = ArgMax<axis=1>(x) y = Gather(c, k)", {"t": ["a" * 999], "s": [2**24]}, "with strings"),
        ("k = ArgMax<axis=1>(x) y = Gather(t, k)", {"t": np.array(["a" * 10**5] + [""] * 10**5, "O")}, "labels take"),
    ],
)
def test_senseless_or_huge_graph_is_refused_with_its_cause(written, body, tensors, cause):
    with pytest.raises(ks.FormatError, match=cause):
        ks.load(written(f"(float[n,4] x) => (y) {{ {body} }}", **tensors))


@pytest.mark.parametrize("opset", [6, 1000])
def test_opset_out_of_range_is_refused(written, opset):
    with pytest.raises(ks.FormatError, match=f"opset {opset}"):
        ks.load(written(LAYER, opset, w=W, b=B))


def test_too_many_nodes_are_refused(written):
    with pytest.raises(ks.FormatError, match="20,001 nodes"):
        ks.load(written("(float[n,4] x) => (y) {" + "y = Relu(x) " * 20_001 + "}"))


def test_truncated_file_is_refused(written):
    path = written(LAYER, w=W, b=B)
    data = path.read_bytes()
    for i in range(len(data) - len("ai.onnx.ml") - 6):  # the last field is an opset that nothing uses
        path.write_bytes(data[:i])
        with pytest.raises(ks.FormatError):
            ks.load(path)


def test_format_is_recognised_by_content(written, tmp_path):
    net = ks.load(written(LAYER, w=W, b=B).rename(tmp_path / "policy.bin"))
    net.save(tmp_path / "kestrel.onnx")
    assert ks.load(tmp_path / "kestrel.onnx").inputs == {"x": (None, 4)}
    with pytest.raises(ValueError, match="dims is for ONNX"):
        ks.load(tmp_path / "kestrel.onnx", dims={"n": 1})


@pytest.fixture
def split(written, tmp_path):
    """A model in a folder of its own, with its weights in a side file."""
    path = tmp_path / "folder" / "split.onnx"
    path.parent.mkdir()
    model = onnx.load(written(LAYER, w=W, b=B))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_side_file_is_read_and_is_named_if_cut_or_missing(split, agrees):
    agrees(ks.load(split), split, (2, 4))
    (split.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(ks.FormatError, match="'w' is damaged or truncated"):
        ks.load(split)
    (split.parent / "weights.bin").unlink()
    with pytest.raises(ks.FormatError, match=r"weights\.bin.*missing"):
        ks.load(split)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_side_file_must_lie_in_the_models_folder(split, tmp_path, way):
    outside = (split.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (split.parent / "link.bin").symlink_to(outside)
    model = onnx.load(split, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[
            way
        ]
    split.write_bytes(model.SerializeToString())
    with pytest.raises(ks.FormatError, match="does not lie in the model's folder"):
        ks.load(split)


def test_documented_ops_are_the_importers_own():
    from kestrel.interop.onnx import table

    page = (Path(__file__).parents[2] / "docs" / "importing.md").read_text()
    assert f"\n\n{table.markdown()}\n\n" in page, "paste the output of `python -m kestrel.interop.onnx.table`"
