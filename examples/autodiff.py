"""Backprop by hand: one neuron's gradients, then a line fitted by a descent loop of our own."""

import numpy as np

import kestrel as ks

x, w, b = ks.Value(2.0, name="x"), ks.Value(-0.5, name="w"), ks.Value(1.5, name="b")
y = ks.tanh(x * w + b)
y.backward()
print(f"y = tanh(x w + b) = {y.data:.4f}")
for value in (x, w, b):
    print(f"dy/d{value.name} = {value.grad:+.4f}")
print(f"\nThe graph, for `dot -Tsvg`:\n{y.graphviz()}\n")

points = np.linspace(-1, 1, 20)
heights = 3 * points - 1
slope, intercept = ks.Value(0.0), ks.Value(0.0)
for step in range(101):
    cost = ((slope * points + intercept - heights) ** 2).mean()
    cost.backward()
    for parameter in (slope, intercept):
        parameter.data -= 0.3 * parameter.grad
        parameter.grad = 0
    if step % 20 == 0:
        print(f"step {step:3}  cost {cost.data:.2e}")
print(f"slope {slope.data:.3f}, intercept {intercept.data:.3f}")
