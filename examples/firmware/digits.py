"""Trains a small convolutional network on MNIST, quantizes it, and classifies test digits on an emulated Cortex-M4."""

import argparse
from pathlib import Path

import board
import numpy as np

import kestrel as ks

IMAGE_COUNT = 100


def trained(x: np.ndarray, y: np.ndarray) -> ks.Network:
    image = ks.Input(784)
    h = ks.relu(ks.Conv2D(8, 5, stride=2)(image.reshape(-1, 28, 28, 1)))
    h = ks.relu(ks.Conv2D(16, 3, stride=2)(h))
    net = ks.Network.from_graph(image, ks.Dense(10)(ks.Flatten()(h)), seed=0)
    net.fit(x, y, loss="cross_entropy", optimizer=ks.Adam(5e-3), epochs=4, progress=False)
    return net


def images_header(levels: np.ndarray, labels: np.ndarray) -> str:
    def braced(values: np.ndarray) -> str:
        return "{" + ",".join(map(str, values)) + "}"

    rows = ",\n".join(map(braced, levels))
    return (
        f"#define IMAGE_COUNT {len(labels)}\n"
        f"static const uint8_t labels[] = {braced(labels)};\n"
        f"static const int8_t images[][784] = {{\n{rows}\n}};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/firmware"), help="a folder (default: %(default)s)")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)

    sample = np.load(board.HERE.parent / "mnist_sample.npz")
    x, x_test = sample["x"] / np.float32(255), sample["x_test"][:IMAGE_COUNT] / np.float32(255)
    small = ks.quantize(trained(x, sample["y"]), x[:500])
    ks.export_c(small, folder / "model.h")

    scale, zero_point = small.input_scales["input"]
    levels = np.clip(np.rint(x_test / scale) + zero_point, -128, 127).astype(np.int8)
    (folder / "images.h").write_text(images_header(levels, sample["y_test"][:IMAGE_COUNT]))
    print("Python:", "".join(map(str, small.predict_int8(levels).argmax(1))))
    print(board.run(folder, board.HERE / "digits.c"), end="")


if __name__ == "__main__":
    main()
