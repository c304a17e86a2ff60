"""Runs a policy in a control loop, one observation at a time, and reports its latency.

python examples/control_loop.py [policy.onnx]
"""

import argparse
import time

import numpy as np

import kestrel as ks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("policy", nargs="?", help="an ONNX or Kestrel file (default: an untrained 48-64-64-12 network)")
parser.add_argument("--steps", type=int, default=10_000)
arguments = parser.parse_args()
if arguments.steps < 1:
    parser.error("--steps must be at least 1")

policy = ks.load(arguments.policy) if arguments.policy else ks.Network([48, 64, 64, 12], "tanh", "tanh", seed=0)
print(policy)

# The arrays are made once, so that a step allocates nothing.
sensors = {name: np.zeros([size or 1 for size in shape], np.float32) for name, shape in policy.inputs.items()}
actions = policy.run(sensors)
generator, nanoseconds = np.random.default_rng(0), np.empty(arguments.steps)

for step in range(arguments.steps):
    for reading in sensors.values():
        generator.standard_normal(dtype=np.float32, out=reading)  # a robot would read its sensors here
    start = time.perf_counter_ns()
    policy.run(sensors, out=actions)
    nanoseconds[step] = time.perf_counter_ns() - start
    # and send `actions` to its motors here

median, tail, worst = np.percentile(nanoseconds / 1000, [50, 99, 100])
print(f"{arguments.steps:,} steps, in microseconds: median {median:.2f}, 99th percentile {tail:.2f}, worst {worst:.2f}")
