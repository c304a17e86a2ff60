"""Train the smallest network that can learn XOR: two inputs, two sigmoid units and one sigmoid output."""

import argparse
import itertools
import time

import numpy as np

import kestrel as ks

REPORTS = 10
TRIAL_STEPS = 20_000  # a start that is still far from XOR after this many steps is in a local minimum
STUCK_COST = 0.01


def network(seed: int) -> ks.Network:
    return ks.Network([2, 2, 1], activation="sigmoid", output="sigmoid", seed=seed)


def good_seed(first: int, inputs: ks.Matrix, targets: ks.Matrix) -> int:
    """With only two hidden units, about one start in six ends in a local minimum, so starts are tried in turn."""
    for seed in itertools.count(first):
        trial = network(seed).fit(
            inputs, targets, loss="mse", optimizer=ks.SGD(1.0), epochs=TRIAL_STEPS, progress=False
        )
        if trial.loss[-1] < STUCK_COST:
            break
        print(f"seed {seed} ends in a local minimum, at cost {trial.loss[-1]:.3f}; trying the next")
    return seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--gradient", choices=["backprop", "finite_difference"], default="backprop", help="its source")
    parser.add_argument("--steps", type=int, default=200_000, help="of gradient descent, on all four rows")
    parser.add_argument("--rate", type=float, default=1.0, help="learning rate")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights to try")
    options = parser.parse_args()
    if options.steps < REPORTS or options.seed < 0 or not options.rate > 0:
        parser.error(f"--steps must be at least {REPORTS}, --seed at least 0 and --rate above 0")

    # One buffer holds the truth table. The inputs and the targets are strided views of it.
    table = ks.Arena(64).matrix(4, 3)
    table[:] = [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    inputs, targets = table[:, :2], table[:, 2:]

    net, optimizer = network(good_seed(options.seed, inputs, targets)), ks.SGD(options.rate)
    print(f"step {0:>9,}  cost {net.evaluate(inputs, targets, loss='mse').loss:.3e}")
    start = time.perf_counter()
    for done, until in itertools.pairwise(options.steps * i // REPORTS for i in range(REPORTS + 1)):
        net.fit(
            inputs,
            targets,
            loss="mse",
            optimizer=optimizer,
            epochs=until - done,
            gradient=options.gradient,
            restore_best=True,
            progress=False,
        )
        print(f"step {until:>9,}  cost {net.evaluate(inputs, targets).loss:.3e}")
    print(f"{options.steps:,} steps by {options.gradient} in {time.perf_counter() - start:.2f} s\n")

    for (a, b), (output,) in zip(np.asarray(inputs), net.predict(inputs), strict=True):
        print(f"{a:.0f} xor {b:.0f} = {output:.4f}")


if __name__ == "__main__":
    main()
