import numpy as np

import kestrel as ks
from kestrel.graph.autodiff import backpropagate
from kestrel.graph.node import topological_order


def test_a_value_with_several_users_gets_the_sum_of_their_shares():
    a = ks.Value(3.0)
    b = a * a
    (b * a + b + a).backward()
    assert (b.grad, a.grad) == (3 + 1, 3 * 9 + 2 * 3 + 1)


def test_a_ladder_of_shared_values_is_walked_once_for_each_rung():
    a = y = ks.Value(0.0)
    for _ in range(100):
        y = y + y
    y.backward()
    assert a.grad == 2.0**100


def test_a_seed_on_an_inner_node_adds_to_what_reaches_it():
    a = ks.Value(2.0)
    b = a * 3
    assert backpropagate({b * 5: ks.Value(1.0), b: ks.Value(10.0)}, {a}.__contains__)[a].data == 3 * (5 + 10)


def test_only_nodes_between_a_wanted_one_and_a_seed_get_gradients():
    a, b = ks.Value(2.0), ks.Value(3.0)
    y = a * ks.tanh(b)
    assert set(backpropagate({y: ks.Value(1.0)}, {a}.__contains__)) == {a, y}


def test_the_order_has_each_node_once_after_its_inputs_at_any_depth():
    x = y = ks.Input(1)
    for _ in range(5000):
        y = y * x
    position = {node: i for i, node in enumerate(topological_order([y, x, y]))}
    assert sorted(position.values()) == list(range(5001))
    assert all(position[source] < i for node, i in position.items() for source in node.inputs)


def test_a_layer_used_twice_around_a_residual_connection_adds_up_its_gradients():
    x, layer = ks.Input(1), ks.Dense(1, bias=False)
    hidden = layer(x)
    net = ks.Network.from_graph(x, hidden + layer(hidden))  # (w + w^2) x
    net.set_weights([[[3]]])
    np.testing.assert_array_equal(net.gradients([[2]], [0], loss="mse"), [[[2 * 24 * (1 + 6) * 2]]])
