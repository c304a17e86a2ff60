"""The generated kernels, forward and backward, against the CPU's executor."""

import numpy as np
import pytest

import kestrel as ks
from kestrel.cuda import blocks, schedule, source
from kestrel.graph.node import OPS, Parameter, apply

from ..graph.recipes import Recipe

ELEMENTWISE = [op for op, rules in OPS.items() if rules.elementwise and not rules.internal and op != "to_float"]
SPECIAL = np.array([0, 1, -1, 2, -3, 0.5, 1e-20, -1e-5, 0.39, -0.41, 9, -20, 50, -50, 1e18, -1e18, np.nan], np.float32)


def squared_error(output, target):
    return (output - target) ** 2


def weight(rng, *shape):
    values = rng.normal(size=shape).astype(np.float32) / shape[0] ** 0.5
    return Parameter(shape, ks.Dense(1), "weight", lambda *_: values, True)


def agree(net, x, close, rng):
    gpu, expected = net.to("cuda"), net.run(x)
    close(gpu.run(x), expected, scale=1)
    y = {name: rng.normal(size=array.shape) for name, array in expected.items()}
    gradients = net.gradients(x, y, loss=squared_error)
    close(gpu.gradients(x, y, loss=squared_error), gradients, 2e-5, max(np.abs(g).max() for g in gradients))
    return gpu


def draw(net, rows, rng):
    return {name: rng.normal(size=[dim or rows for dim in shape]) for name, shape in net.inputs.items()}


def operands_of(op):
    try:
        OPS[op].shape(())
    except ValueError:
        return 2
    return 1


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_each_elementwise_op_in_the_table_matches_the_cpu_at_every_scale(torch, op):
    inputs = [ks.Input(len(SPECIAL), name) for name in "ab"[: operands_of(op)]]
    net = ks.Network.from_graph(inputs, apply(op, *inputs))
    grid = np.tile(SPECIAL, (len(SPECIAL), 1))
    x = dict(zip(net.inputs, (grid, np.nan_to_num(grid.T)), strict=False))
    # GELU's tail is 1 + erf(x), which cancels.
    np.testing.assert_allclose(
        net.to("cuda").run(x)["output"], net.run(x)["output"], 1e-5, 1e-6 * (op == "gelu") + 1e-37
    )


@pytest.mark.parametrize(
    ("sizes", "activation", "output", "launches"),
    [
        ([64, 64, 64, 64, 64], "relu", "linear", 1),
        ([3, 17, 1, 5], "tanh", "sigmoid", 1),
        ([300, 100, 65, 10], "gelu", "softmax", 1),
        ([48, 512, 256, 128, 12], "elu", "linear", 3),
        ([5, 260, 257], "silu", "softmax", 6),
    ],
)
def test_layers_of_any_width_match_the_cpu_in_few_launches(close, rng, sizes, activation, output, launches):
    net = ks.Network(sizes, activation, output, seed=0)
    net.set_weights([w + 0.1 * rng.normal(size=w.shape) * (w.ndim == 1) for w in net.get_weights()])
    assert len(agree(net, draw(net, 19, rng), close, rng)._model.code.main) == launches


def test_residuals_branches_and_normalisation_stay_in_one_kernel(close, rng):
    x = ks.Input(20)
    h = ks.relu(ks.Dense(24)(x))
    h = ks.LayerNorm()(h + ks.PReLU()(ks.Dense(24)(h)) * ks.sigmoid(ks.Dense(24)(x)))
    net = ks.Network.from_graph(x, {"action": ks.tanh(ks.Dense(3)(h)), "value": ks.Dense(1)(h)}, seed=0)
    model = agree(net, draw(net, 18, rng), close, rng)._model
    assert (len(model.code.main), model.plan.scratch_bytes) == (1, 0)


def test_a_long_batch_is_summed_in_parts(close, rng):
    net = ks.Network([3, 4, 2], "tanh", seed=0)
    gpu, x, y = net.to("cuda"), rng.normal(size=(530, 3)), rng.normal(size=(530, 2))
    close(gpu.gradients(x, y), net.gradients(x, y))
    (planned,) = gpu._model._planned.values()
    assert any(group.works[0].parts > 1 for groups in planned.code.main for group in groups)


def test_the_blocks_and_64_bit_positions_of_huge_batches_match_the_cpu(close, rng, monkeypatch):
    monkeypatch.setattr(blocks, "PROCESSORS", 1)
    monkeypatch.setattr(source, "LONG", 1)
    net = ks.Network([3, 130, 2], "tanh", seed=0)
    agree(net, draw(net, 520, rng), close, rng)


def test_a_graph_with_no_batch_runs_whole_and_splits_its_long_sums(close, rng):
    x = ks.Input((2, 4200), batch=False)
    net = ks.Network.from_graph(x, {"sums": x @ weight(rng, 4200, 3), "most": x.max(1), "mixed": x[:, :9].mean(0)})
    code = agree(net, draw(net, 1, rng), close, rng)._model.code
    assert {group.works[0].op for group in code.main[0] if group.works[0].parts > 1} == {"product", "max"}


def test_padding_with_gaps_and_a_batch_in_the_columns(close, rng):
    x = ks.Node("input", (), {}, (6, ks.Input(1).shape[0]))
    h = (weight(rng, 9, 6) @ x).T
    net = ks.Network.from_graph(x, {"strided": ks.tanh(h[:, ::-2]), "padded": ks.Pad(2)(h.reshape(-1, 3, 3))})
    agree(net, draw(net, 5, rng), close, rng)


@pytest.mark.parametrize("width", [5, 70, 300])
def test_argmax_takes_the_first_of_equals(torch, rng, width):
    x = ks.Input(width)
    rows = rng.integers(0, 3, (6, width)).astype(np.float32)
    rows[0], rows[1, 3] = -np.inf, np.inf
    chosen = ks.Network.from_graph(x, x.apply("argmax")).to("cuda").predict(rows)
    np.testing.assert_array_equal(chosen, rows.argmax(1, keepdims=True).astype(np.int32), strict=True)


def test_the_softmax_of_a_huge_product_is_finite(close):
    x, rows = ks.Input(4), np.array([[1, 2, 3, 7], [-9, -7, -11, -13]]) * 1.234e12
    close(ks.Network.from_graph(x, ks.softmax(x * 0.3)).to("cuda").predict(rows), np.eye(4)[[3, 1]])


def test_a_kernels_arguments_do_not_grow_with_the_graph(torch, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_TILES", 10)
    x = ks.Input(2)
    code = ks.Network.from_graph(x, [x * np.array([i, 2.0]) for i in range(100)]).to("cuda")._model.code
    assert max(len(kernel.arguments) for kernel in code.kernels(code.main, 1, None)) == 1 + 2 * 10


def test_a_nan_reaches_its_own_row_and_no_other(torch, rng):
    x = ks.Input(7)
    h = ks.relu(ks.Dense(20)(ks.log(abs(ks.Dense(9)(x)))))  # the logarithm is infinite past the tile's edge
    net = ks.Network.from_graph(x, [ks.softmax(ks.Dense(3)(h)), x.max(1, keepdims=True)], seed=0)
    rows = rng.normal(size=(5, 7))
    rows[2, 4] = np.nan
    for result in net.to("cuda").predict(rows):
        np.testing.assert_array_equal(np.isnan(result), np.broadcast_to(np.arange(5)[:, None] == 2, result.shape))


def test_random_graphs_match_the_cpu(close, gpu_seed, monkeypatch):
    # Low limits send these narrow graphs down the paths of wide and long ones.
    low = [{}, {"CHUNK": 16, "MOST_GROUPS": 2, "MOST_TILES": 9}, {"NARROW": 3, "NARROW_PRODUCT": 2}][gpu_seed % 3]
    for name, value in low.items():
        monkeypatch.setattr(schedule, name, value)
    recipe = Recipe([gpu_seed, 9])
    net, rows = ks.Network.from_graph(recipe.inputs, recipe.outputs), recipe.pick((1, 2, 7))
    x, y = recipe.draw(recipe.inputs, rows), recipe.draw(recipe.outputs, rows)
    gpu, options = net.to("cuda"), {"loss": squared_error, "batch_size": rows + recipe.pick((0, 3))}
    close(gpu.run(x), net.run(x), 1e-4, 1)
    costs = [each.trainer(optimizer=ks.SGD(1.0), **options)(x, y) for each in (gpu, net)]
    close(*costs, 1e-4)
    close(gpu.get_weights(), net.get_weights(), 2e-4, max(np.abs(w).max() for w in net.get_weights()))


@pytest.mark.parametrize("name", ["go1_policy", "tron1_policy", "godot_ppo", "godot_sac"])
def test_imported_policies_match_the_cpu(shared, close, rng, name):
    pytest.importorskip("onnx")
    net = ks.load(shared / "models" / f"{name}.onnx")
    x = draw(net, 3, rng)
    close(net.to("cuda").run(x), net.run(x), scale=1)


def test_names_never_reach_a_kernels_text(torch, rng):
    name = 'x"); import os  # \n'
    x = ks.Input(3, name)
    code = ks.Network.from_graph(x, {name + "y": ks.Dense(2, name=name)(x)}).to("cuda")._model.code
    assert not any("import" in kernel.text for kernel in code.kernels(code.main, 1, None))
