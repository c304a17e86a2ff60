"""Convolution, pooling, padding, recurrence and branches in small ONNX files, against ONNX Runtime."""

import numpy as np
import pytest

import kestrel as ks

pytest.importorskip("onnx")

AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def attributes(**given):
    return ", ".join(f'{k}="{v}"' if isinstance(v, str) else f"{k}={np.array(v).tolist()}" for k, v in given.items())


def dims(*shape):
    return f"float[{','.join(map(str, shape))}]"


def random_window(rng):
    rank = rng.integers(1, 4)
    kernel, auto_pad = rng.integers(1, 4, rank), str(rng.choice(AUTO_PADS))
    window = {"kernel_shape": kernel, "strides": rng.integers(1, kernel + 1), "auto_pad": auto_pad}
    if auto_pad == "NOTSET":  # ONNX Runtime dilates only then
        window |= {"pads": rng.integers(0, np.tile(kernel, 2)), "dilations": rng.integers(1, 3, rank)}
    return rng.integers(5, 9, rank).tolist(), window


@pytest.mark.parametrize("seed", range(20))
def test_convolution_and_its_batch_normalisation_become_one_layer(seed, written, agrees):
    rng = np.random.default_rng(seed)
    (space, window), (groups, channels, filters) = random_window(rng), rng.integers(1, 4, 3).tolist()
    path = written(
        f"""({dims("n", groups * channels, *space)} x) => ({dims(*"?" * (len(space) + 2))} y) {{
            z = Conv<{attributes(group=groups, **window)}>(x, w, bias)
            y = BatchNormalization(z, scale, shift, mean, variance)
        }}""",
        w=rng.normal(size=(groups * filters, channels, *window["kernel_shape"])),
        **{name: rng.uniform(0.5, 1, groups * filters) for name in ("bias", "scale", "shift", "mean", "variance")},
    )
    net = ks.load(path)
    agrees(net, path, (3, groups * channels, *space))
    assert net.layers == [f"conv{len(space)}d_0"]
    shapes = [(*window["kernel_shape"], channels, groups * filters), (groups * filters,)]
    assert [w.shape for w in net.get_weights()] == shapes


@pytest.mark.parametrize("seed", range(40))
def test_pooling(seed, written, agrees):
    rng = np.random.default_rng(seed)
    space, window = random_window(rng)
    op, options = ("MaxPool", {}) if seed % 2 else ("AveragePool", {"count_include_pad": seed // 2 % 2})
    if seed % 8 == 6:  # a dilated window that overhangs and counts its padding is refused
        window.pop("dilations", None)
    node = f"{op}<{attributes(ceil_mode=seed // 4 % 2, **window, **options)}>(x)"
    path = written(f"({dims('n', 3, *space)} x) => ({dims(*'?' * (len(space) + 2))} y) {{ y = {node} }}", opset=19)
    agrees(ks.load(path), path, (2, 3, *space))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_on_chosen_axes_with_a_negative_count(mode, written, agrees):
    text = f'(float[n,5,6] x) => (float[?,?,?] y) {{ y = Pad<mode="{mode}">(x, pads, value, axes) }}'
    path = written(text, opset=19, pads=[2, -1, 1, 2], value=1.5, axes=[-1, 1])
    agrees(ks.load(path), path, (2, 5, 6))


def recurrent_file(written, op, rows, steps=4, extra="", tail="", **given):
    rng, count = np.random.default_rng(0), 1 + (given.get("direction") == "bidirectional")
    width, states = (20, "hc") if op == "LSTM" else (15, "h")
    return written(
        f"""({dims(steps, rows, 3)} x, {", ".join(f"{dims(count, rows, 5)} {s}" for s in states)})
            => (float[?,?,?,?] y, {", ".join(f"float[?,?,?] last_{s}" for s in states)}) {{
            y, {", ".join(f"last_{s}" for s in states)} = {op}<{attributes(hidden_size=5, **given)}{extra}>(
                x, w, r, b, {tail or ", " + ", ".join(states)})
        }}""",
        **{
            name: rng.normal(0, 0.5, (count, *s)) for name, s in dict(w=(width, 3), r=(width, 5), b=[2 * width]).items()
        },
        peepholes=np.ones((count, 15)),
        ragged=np.array([4, 2], np.int32),
    )


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "options"), [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1})])
@pytest.mark.parametrize("steps", [1, 4])
def test_recurrent_file_for_one_row_takes_any_number(op, options, direction, steps, written, agrees):
    net = ks.load(recurrent_file(written, op, 1, steps, direction=direction, **options))
    count, roles = 1 + (direction == "bidirectional"), ["weight", "recurrent", "bias", "recurrent_bias"]
    names = [f"{op.lower()}0.{p}{role}" for p in ("", "reverse_")[:count] for role in roles[: 3 + (op == "GRU")]]
    assert list(net._model.graph.parameters) == names
    path = recurrent_file(written, op, "n", steps, direction=direction, **options)
    for each in (net, ks.load(path)):
        agrees(each, path, (steps, 6, 3), *[(count, 6, 5)] * (len(net.inputs) - 1))


def test_weights_that_are_rearranged_for_each_use_stay_tied(written, agrees):
    rng = np.random.default_rng(0)
    path = written(
        """(float[4,n,3] x) => (float[1,n,3] y) {
            w1 = Unsqueeze(w, zero)
            every = LSTM<hidden_size=3>(x, w1, r, b)
            h = Squeeze(every, one)
            again = Constant<value_ints=[0]>()
            w2 = Unsqueeze(w, again)
            unused, y = LSTM<hidden_size=3>(h, w2, r, b)
        }""",
        **{name: rng.normal(size=shape) for name, shape in {"w": (12, 3), "r": (1, 12, 3), "b": (1, 24)}.items()},
        zero=[0],
        one=[1],
    )
    net = ks.load(path)
    agrees(net, path, (4, 2, 3))
    assert [w.shape for w in net.get_weights()] == [(3, 12), (3, 12), (12,)]


def test_the_dimension_named_batch_is_the_batch(written):
    path = recurrent_file(written, "GRU", "batch", "time")
    with pytest.raises(ks.FormatError, match=r"dims=\{'time'"):
        ks.load(path)
    assert ks.load(path, dims={"time": 7}).inputs["x"] == (7, None, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"clip": 1.0}, "clip"),
        ({"input_forget": 1}, "input_forget"),
        ({"extra": ', activations=["Sigmoid", "Relu", "Tanh"]'}, "activations"),
        ({"tail": ", h, c, peepholes"}, "peepholes"),
        ({"tail": "ragged, h, c"}, "sequence_lens"),
        ({"steps": 10**6}, "limit|unrolled"),
    ],
)
def test_unsupported_recurrence_is_refused_by_name(options, cause, written):
    with pytest.raises(ks.FormatError, match=f"LSTM .*({cause})"):
        ks.load(recurrent_file(written, "LSTM", 2, **options))


@pytest.mark.parametrize(
    "node",
    [
        "Conv<group=0>(x, w)",
        "Conv<strides=[0]>(x, w)",
        "Conv<kernel_shape=[2]>(x, w)",
        "Conv<pads=[1]>(x, w)",
        "Conv(x, w, huge)",
        "MaxPool<kernel_shape=[2, 2]>(x)",
        "AveragePool<kernel_shape=[2000000000], pads=[1999999999, 1999999999]>(x)",
        'Pad<mode="wrap">(x, huge)',
        "Pad(x, cropped)",
    ],
)
def test_senseless_window_is_refused(node, written):
    tensors = {"w": np.ones((2, 2, 3)), "huge": [0, 0, 0, 0, 0, 10**7], "cropped": [0, 0, -5, 0, 0, -5]}
    with pytest.raises(ks.FormatError, match=f"{node[:3]}.* 'y'"):
        ks.load(written(f"(float[n,2,8] x) => (float[?,?,?] y) {{ y = {node} }}", **tensors))


BRANCHES = """(float[n,3] x) => (float[n,3] y) {{
    shape = Shape(x)
    width = Gather(shape, one)
    h = Relu(x)
    {condition}
    y = If(c) <
        then_branch = a() => (float[n,3] t) {{
            t = If(c) <
                then_branch = c() => (float[n,3] u) {{ u = MatMul(h, w) }},
                else_branch = d() => (float[n,3] u) {{ u = Neg(h) }}
            >
        }},
        else_branch = b() => (float[n,3] t) {{ t = Sin(x) }}
    >
}}"""


def test_constant_condition_picks_a_branch_that_reads_outer_values(written, agrees):
    path = written(BRANCHES.format(condition="c = Greater(width, one)"), one=1, w=np.arange(9.0).reshape(3, 3))
    net = ks.load(path)
    agrees(net, path, (4, 3))
    assert net.layers == ["dense0"]


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("c = Less(width, one)", "If 'y': in its branch, Sin 't'"),
        ("c = Cast<to=9>(h)", "If 'y': its condition must be constant"),
        ("c = Loop<body = e(int64 i, bool k) => (bool k, bool k) {}>(one, )", "Loop 'c'"),
    ],
)
def test_other_control_flow_is_refused_by_name(condition, cause, written):
    with pytest.raises(ks.FormatError, match=cause):
        ks.load(written(BRANCHES.format(condition=condition), one=1, w=np.eye(3)))


def test_transposes_of_a_keras_export_cancel_and_clip_becomes_relu6(written, agrees):
    rng = np.random.default_rng(0)
    path = written(
        """(float[n,8,8,3] x) => (float[n,2,2,4] y) {
            a = Transpose<perm=[0,3,1,2]>(x)
            b = Conv(a, w)
            c = Clip(b, zero, six)
            d = MaxPool<kernel_shape=[3,3], strides=[3,3]>(c)
            y = Transpose<perm=[0,2,3,1]>(d)
        }""",
        w=rng.normal(size=(4, 3, 3, 3)),
        zero=0.0,
        six=6.0,
    )
    net = ks.load(path)
    agrees(net, path, (2, 8, 8, 3))
    assert "relu6" in [node.op for node in net._model.graph.nodes]
    assert [step.op for step in net._model.plan.steps] == ["product", "max_pool"]


def test_image_file_that_drops_its_batch_axis_for_a_while_takes_any_batch(written, runtime):
    rng = np.random.default_rng(0)
    path = written(
        """(float[1,2,5] x) => (float[1,15] y) {
            a = Conv<pads=[1,1]>(x, w)
            b = Squeeze(a, first)
            y = Reshape(b, shape)
        }""",
        w=rng.normal(size=(3, 2, 3)),
        first=[0],
        shape=[1, 15],
    )
    x = rng.standard_normal((4, 2, 5), np.float32)
    expected = [runtime(path)({"x": row[None]})["y"][0] for row in x]
    np.testing.assert_allclose(ks.load(path).predict(x), expected, atol=1e-5)
