"""Train a network to read handwritten digits."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kestrel as ks

Split = tuple[NDArray[np.float32], NDArray[np.int64]]
SAMPLE = Path(__file__).with_name("mnist_sample.npz")
SHADES = " .:-=+*#%@"
MISTAKES = 12


def mlp(hidden: list[int], seed: int) -> ks.Network:
    return ks.Network([784, *hidden, 10], activation="relu", output="softmax", seed=seed)


def residual(hidden: list[int], seed: int) -> ks.Network:
    x = ks.Input(784)
    h = ks.relu(ks.Dense(hidden[0])(x))
    for width in hidden[1:]:
        h = h + ks.relu(ks.Dense(width)(h))
    return ks.Network.from_graph(x, ks.softmax(ks.Dense(10)(h)), seed=seed)


def tanh(hidden: list[int], seed: int) -> ks.Network:
    return ks.Network([784, *hidden, 10], activation="tanh", output="linear", seed=seed)


def cnn(hidden: list[int], seed: int) -> ks.Network:
    """A convolution and a pooling for each width but the last, which is a dense layer's."""
    x = ks.Input(784)
    h = x.reshape(-1, 28, 28, 1)
    for filters in hidden[:-1]:
        h = ks.relu(ks.MaxPool2D(2)(ks.Conv2D(filters, 3, init="he")(h)))
    h = ks.relu(ks.Dense(hidden[-1], init="he")(ks.Dropout(0.25)(ks.Flatten()(h))))
    return ks.Network.from_graph(x, ks.softmax(ks.Dense(10)(h)), seed=seed)


class Recipe(NamedTuple):
    build: Callable[[list[int], int], ks.Network]
    hidden: list[int]
    loss: str
    optimizer: str
    rate: float
    batch_size: int
    epochs: int


RECIPES = {
    "mlp": Recipe(mlp, [256], "cross_entropy", "adam-cosine", 3e-3, 128, 10),
    "residual": Recipe(residual, [16, 16], "cross_entropy", "sgd", 0.01, 64, 20),
    "tanh": Recipe(tanh, [32, 16], "sse", "sgd", 0.001, 32, 20),
    "cnn": Recipe(cnn, [16, 32, 128], "cross_entropy", "adam-cosine", 3e-3, 64, 5),
}
OPTIMIZERS: dict[str, Callable[[Recipe], ks.SGD | ks.Adam]] = {
    "sgd": lambda recipe: ks.SGD(recipe.rate),
    "adam": lambda recipe: ks.Adam(recipe.rate),
    "adam-cosine": lambda recipe: ks.Adam(recipe.rate, schedule=ks.CosineDecay(recipe.epochs)),
}


def parse() -> tuple[argparse.Namespace, Recipe]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Each model has its own default hyperparameters.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", metavar="DIR", help="a folder with MNIST's four files (default: cache or download)")
    source.add_argument("--sample", action="store_true", help="use the small sample of MNIST beside this script")
    parser.add_argument("--model", choices=RECIPES, default="mlp")
    parser.add_argument("--hidden", type=int, nargs="+", metavar="WIDTH")
    parser.add_argument("--loss", choices=["cross_entropy", "mse", "sse"])
    parser.add_argument("--optimizer", choices=OPTIMIZERS)
    parser.add_argument("--rate", type=float, help="learning rate")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="cpu, or cuda for an NVIDIA GPU (default: cpu)")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves and the worst mistakes (needs matplotlib)")
    parser.add_argument("--save", metavar="FILE", help="save the trained network")
    options = parser.parse_args()
    given = {name: value for name, value in vars(options).items() if name in Recipe._fields and value is not None}
    return options, RECIPES[options.model]._replace(**given)


def load(options: argparse.Namespace) -> tuple[Split, Split, bool]:
    """The training and test data, and whether they are the sample."""
    if not options.sample:
        try:
            return *ks.datasets.mnist(options.data), False
        except ConnectionError as error:
            print(error, file=sys.stderr)
    with np.load(SAMPLE) as sample:
        train, test = (
            (sample["x" + part] / np.float32(255), sample["y" + part].astype(np.int64)) for part in ("", "_test")
        )
    return train, test, True


def show_digit(image: NDArray[np.float32], label: int, scores: NDArray[np.float32]) -> None:
    """Two rows of pixels make one line of text, since a character is about twice as tall as it is wide."""
    shades = (image.reshape(14, 2, 28).mean(axis=1) * (len(SHADES) - 1)).round().astype(int)
    beside = ["", f"label {label}, read as {scores.argmax()}"]
    beside += [f"{digit} {score:6.1%} {'#' * round(20 * score)}" for digit, score in enumerate(scores)] + ["", ""]
    for row, text in zip(shades, beside, strict=True):
        print(f"|{''.join(SHADES[shade] for shade in row)}|  {text}".rstrip())


def plot(figure: Any, history: ks.History, test: Split, scores: NDArray[np.float32]) -> None:
    images, labels = test
    left, right = figure.subfigures(1, 2, width_ratios=[5, 4])
    history.plot(axes=left.subplots())
    left.suptitle("Training, with the test images as validation")
    right.suptitle("The most confident mistakes")
    wrong = np.flatnonzero(scores.argmax(axis=1) != labels)
    worst = wrong[np.argsort(-scores[wrong].max(axis=1))]
    panels = right.subplots(3, MISTAKES // 3).ravel()
    for axes, i in zip(panels, worst, strict=False):
        axes.imshow(images[i].reshape(28, 28), cmap="gray_r")
        axes.set_title(f"{labels[i]} read as {scores[i].argmax()}", fontsize=10)
    for axes in panels:
        axes.set_axis_off()


def main() -> None:
    options, recipe = parse()
    if options.plot:
        from matplotlib.figure import Figure  # before training, in case it is missing
    (x, y), (x_test, y_test), sampled = load(options)
    print(f"{'A sample of MNIST' if sampled else 'MNIST'}: {len(x):,} training and {len(x_test):,} test images")
    net = recipe.build(recipe.hidden, options.seed).to(options.device)
    print(net.summary(), end="\n\n")

    def targets(labels: NDArray[np.int64]) -> NDArray[Any]:
        return labels if recipe.loss == "cross_entropy" else np.eye(10, dtype=np.float32)[labels]

    def accuracy() -> float:
        return float(np.mean(net.predict(x_test).argmax(axis=1) == y_test))

    def report(epoch: int, history: ks.History) -> None:
        print(f"epoch {epoch:2}/{recipe.epochs}  cost {history.loss[-1]:.4f}  test accuracy {accuracy():.2%}")

    start = time.perf_counter()
    history = net.fit(
        x,
        targets(y),
        loss=recipe.loss,
        optimizer=OPTIMIZERS[recipe.optimizer](recipe),
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        seed=options.seed,
        validation=(x_test, targets(y_test)) if options.plot else None,  # only for the curves; it selects nothing
        callback=report,
        progress=False,
    )
    seconds = time.perf_counter() - start

    scores = net.predict(x_test)
    if recipe.build is tanh:  # its linear outputs estimate the probabilities, but can stray past 0 and 1
        scores = scores.clip(1e-6, None) / scores.clip(1e-6, None).sum(axis=1, keepdims=True)
    print()
    show_digit(x_test[0], y_test[0], scores[0])
    print()
    if options.plot:
        figure = Figure(figsize=(11, 4.5), layout="constrained")
        plot(figure, history, (x_test, y_test), scores)
        figure.savefig(options.plot)
    if options.save:
        net.save(options.save)
    target = ks.isa() if net.device == "cpu" else net.device
    print(f"time: {seconds:.2f} s\narena: {net.arena_bytes:,} bytes\ninstruction set: {target}")
    print(f"test accuracy: {accuracy():.2%}" + " (on the sample, not all of MNIST)" * sampled)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, ImportError, MemoryError, RuntimeError, ks.DivergenceError) as error:
        sys.exit(f"error: {error}")
