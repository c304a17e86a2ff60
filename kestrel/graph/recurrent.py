"""Recurrent layers, unrolled: each step is ordinary ops, so autodiff, fusion and the planner need nothing new.

Sequences are shaped (batch, time, features). Gates lie side by side in ONNX's order, which keeps the sigmoids together.
"""

from collections.abc import Callable, Sequence

from kestrel.graph import shapes
from kestrel.graph.model import MAX_NODES
from kestrel.graph.node import Node, apply

States = tuple[Node, ...]
Cell = Callable[[Node, States], States]  # from one step's share of the input product, and the state, to the next state

NODES_A_STEP = 16  # at least


def lstm_cell(recurrent: Node) -> Cell:
    """The gates are input, output, forget and candidate; the state is (h, c)."""
    units = shapes.length(recurrent.shape[0])

    def cell(inflow: Node, state: States) -> States:
        h, c = state
        gates = h @ recurrent + inflow
        opened = gates[:, : 3 * units].apply("sigmoid")
        c = opened[:, 2 * units :] * c + opened[:, :units] * gates[:, 3 * units :].apply("tanh")
        return opened[:, units : 2 * units] * c.apply("tanh"), c

    return cell


def gru_cell(recurrent: Node, recurrent_bias: Node, reset_after: bool) -> Cell:
    """The gates are update, reset and candidate; the state is (h,).

    The reset gate scales the candidate's recurrent product if `reset_after`, as in PyTorch and Keras; otherwise it
    scales h before that product.
    """
    units = shapes.length(recurrent.shape[0])
    gate_weights, candidate_weights = recurrent[:, : 2 * units], recurrent[:, 2 * units :]
    gate_bias, candidate_bias = recurrent_bias[: 2 * units], recurrent_bias[2 * units :]

    def cell(inflow: Node, state: States) -> States:
        (h,) = state
        if reset_after:
            carried = h @ recurrent + recurrent_bias
            gates = (carried[:, : 2 * units] + inflow[:, : 2 * units]).apply("sigmoid")
            recalled = gates[:, units:] * carried[:, 2 * units :]
        else:
            gates = (h @ gate_weights + gate_bias + inflow[:, : 2 * units]).apply("sigmoid")
            recalled = (gates[:, units:] * h) @ candidate_weights + candidate_bias
        candidate = (recalled + inflow[:, 2 * units :]).apply("tanh")
        return (candidate + gates[:, :units] * (h - candidate),)

    return cell


def zero_state(x: Node, units: int) -> Node:
    return x.constant(0).broadcast_to((x.shape[0], units))


def unroll(cell: Cell, inflow: Node, state: Sequence[Node], reverse: bool = False) -> tuple[Node, States]:
    """Every step's h, in the order of the input, and the last state. `inflow` is x @ weight + bias, for all steps."""
    if len(inflow.shape) != 3 or inflow.batch_axis:
        raise ValueError(f"a sequence must be shaped (batch, time, features), got {inflow.shape}")
    steps = shapes.length(inflow.shape[1])
    if not 0 < steps <= MAX_NODES // NODES_A_STEP:
        raise ValueError(
            f"a recurrent layer is unrolled over 1 to {MAX_NODES // NODES_A_STEP:,} steps, got {steps:,}; "
            "run a longer sequence in pieces, carrying the state"
        )
    direction, current, outputs = -1 if reverse else 1, tuple(state), []
    for t in range(steps)[::direction]:
        current = cell(inflow[:, t], current)
        outputs.append(current[0].reshape(current[0].shape[0], 1, current[0].shape[1]))
    return apply("concatenate", *outputs[::direction], axis=1) if steps > 1 else outputs[0], current
