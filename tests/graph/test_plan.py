"""What the passes leave of a graph, and where its buffers go."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kestrel as ks
from kestrel.graph.placement import place
from kestrel.objective import Task


def plan_of(inputs, outputs):
    return ks.Network.from_graph(inputs, outputs)._model.plan


def training_plan(net, rows=32, clip_norm=None):
    model = net._model
    task = Task(model.objective(None, None), rows, "train", tuple(model.graph.parameters), clip_norm=clip_norm)
    return model.planned(task).plan


def ops(plan):
    """Each step as its op and whatever is fused into it."""
    return [
        "+".join([s.op, *["bias"] * s.attributes.get("bias", 0), *(op for op, _ in s.attributes.get("stages", ()))])
        for s in plan.steps
    ]


def clashes(sizes, lifetimes, offsets):
    """The pairs of buffers that share a byte at some step."""
    return [
        (i, j)
        for i, j in itertools.combinations(range(len(sizes)), 2)
        if max(lifetimes[i][0], lifetimes[j][0]) <= min(lifetimes[i][1], lifetimes[j][1])
        and max(offsets[i], offsets[j]) < min(offsets[i] + sizes[i], offsets[j] + sizes[j])
    ]


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "elu", "leaky_relu", "silu", "gelu"])
def test_a_layer_is_one_step(activation):
    plan = ks.Network([8, 16, 4], activation, "softmax")._model.plan
    assert ops(plan) == [f"product+bias+{activation}", "product+bias", "softmax"]


def test_a_residual_addition_joins_the_product():
    x = ks.Input(8)
    assert ops(plan_of(x, x + ks.relu(ks.Dense(8)(x)))) == ["product+bias+relu+add"]


def test_a_product_with_two_readers_is_kept_and_computed_once():
    x = ks.Input(8)
    z = ks.Dense(8)(x)
    assert ops(plan_of(x, [z, ks.relu(z)])) == ["product+bias", "relu"]


def test_views_constants_and_duplicates_take_no_step():
    x = ks.Input((4, 6))
    views = [x.reshape(-1, 2, 2, 6).transpose(0, 2, 1, 3)[..., 1:4] for _ in range(2)]
    assert ops(plan_of(x, ks.tanh(views[0]) * ks.exp(ks.Node.constant(2)) + ks.tanh(views[1]))) == [
        "tanh",
        "multiply",
        "add",
    ]


def test_training_fuses_slopes_and_updates_and_sends_no_gradient_to_the_input():
    plan = training_plan(ks.Network([8, 16, 4], "tanh", "softmax"))
    backward, updates = ops(plan)[plan.forward_end : plan.backward_end], ops(plan)[plan.backward_end :]
    assert [op for op in backward if op.startswith("product")] == ["product+tanh_gradient"]
    assert sorted(updates) == ["learn", "learn", "update", "update"]
    assert "softmax" not in ops(plan)


@pytest.mark.parametrize(
    ("sizes", "lifetimes", "offsets"),
    [
        ([], [], []),
        ([64, 64, 64, 64], [(0, 1), (1, 2), (2, 3), (3, 4)], [0, 64, 0, 64]),
        ([1, 200, 65], [(0, 0)] * 3, [0, 192, 64]),
        ([256, 128, 64, 64, 64], [(0, 0), (0, 1), (1, 1), (1, 1), (0, 1)], [0, 320, 0, 64, 256]),
        ([192, 128, 128, 192], [(0, 1), (1, 2), (2, 3), (3, 4)], [0, 192, 0, 128]),
    ],
)
def test_buffers_fill_the_least_room_from_both_ends(sizes, lifetimes, offsets):
    assert place(sizes, lifetimes, 64) == offsets


def test_the_checker_finds_a_clash():
    assert clashes([65, 1, 1], [(0, 1), (1, 2), (2, 2)], [0, 64, 0]) == [(0, 1)]


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9), st.integers(0, 4))), st.sampled_from([4, 64]))
def test_buffers_alive_together_never_overlap(buffers, alignment):
    sizes, lifetimes = [size for size, _, _ in buffers], [(first, first + span) for _, first, span in buffers]
    offsets = place(sizes, lifetimes, alignment)
    assert not clashes(sizes, lifetimes, offsets)
    assert all(offset % alignment == 0 for offset in offsets)


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_of_layers_takes_little_more_than_is_alive_at_one_step(seed):
    rng = np.random.default_rng(seed)
    h = x = ks.Input((32, 32, 3))
    for _ in range(rng.integers(2, 9)):
        size, filters = int(rng.choice([1, 3, 5])), int(rng.integers(1, 64))
        convolution = ks.Conv2D(filters, size, int(rng.integers(1, 3)), "same")
        h = ks.relu(convolution(h)) if rng.random() < 0.7 else ks.MaxPool2D(2, padding="same")(h)
    plan = plan_of(x, ks.softmax(ks.Dense(10)(ks.Flatten()(h))))
    alive = [
        sum(buffer.size for buffer, (first, last) in plan.lifetimes.items() if first <= step <= last)
        for step in range(len(plan.steps))
    ]
    assert plan.scratch_bytes <= 1.1 * max(alive)


def test_a_chain_of_any_depth_takes_two_buffers():
    plan = ks.Network([16] * 30)._model.plan
    size = 4 * 16 * plan.rows
    assert [step.out.buffer.offset for step in plan.steps] == [size, 0] * 14 + [size]
    assert plan.scratch_bytes == 2 * size
    assert str(plan).startswith(f"scratch@{size}(n, 16) = product(scratch@0(n, 16), weights@0(16, 16)")


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_no_step_of_training_writes_over_a_buffer_that_is_still_needed(clip_norm):
    plan = training_plan(ks.Network([30, 7, 50, 20, 3], "gelu", "softmax", dropout=0.5), clip_norm=clip_norm)
    touched = {port.buffer: [-1] for port in plan.inputs}
    for i, step in enumerate(plan.steps):
        for view in (step.out, *step.operands):
            if view.buffer.region == "scratch":
                touched.setdefault(view.buffer, []).append(i)
    sizes, offsets = np.array([(buffer.size, buffer.offset) for buffer in touched]).T
    assert not clashes(sizes, [(min(steps), max(steps)) for steps in touched.values()], offsets)
    assert (sizes + offsets).max() == plan.scratch_bytes < sizes.sum()
