"""What `fit` and `evaluate` report."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class Evaluation(NamedTuple):
    loss: float
    accuracy: float | None  # from 0 to 1; None unless the network is a classifier


class History:
    """One figure an epoch, for one call of `fit`. The validation lists are empty where they do not apply.

    `loss` is taken as the epoch goes, each mini-batch before its own update; the others at the epoch's end.
    """

    def __init__(self) -> None:
        self.loss: list[float] = []
        self.val_loss: list[float] = []
        self.val_accuracy: list[float] = []
        # Counted from 1, where epochs were judged; 0 is the weights before the first.
        self.best_epoch: int | None = None
        self.stopped_early = False

    def __repr__(self) -> str:
        last = [
            f", {name}={values[-1]:.4g}" for name, values in vars(self).items() if isinstance(values, list) and values
        ]
        return f"History({len(self.loss)} epochs{''.join(last)})"

    def plot(self, path: str | os.PathLike[str] | None = None, *, axes: Any = None) -> Any:
        """Draw the curves on new or given matplotlib axes, save the figure if there is a path, and return it."""
        if axes is None:
            try:
                from matplotlib import figure, pyplot
            except ImportError as error:
                raise ImportError("plot needs matplotlib, Kestrel's 'plot' extra: pip install matplotlib") from error
            # A figure that goes to a file is kept from pyplot, which would hold it open.
            axes = (pyplot.figure if path is None else figure.Figure)(layout="constrained").subplots()
        epochs = range(1, len(self.loss) + 1)
        marker = "." if len(self.loss) <= 50 else None
        lines = axes.plot(epochs, self.loss, marker=marker, label="training loss")
        if self.val_loss:
            lines += axes.plot(epochs, self.val_loss, marker=marker, label="validation loss")
        axes.set(
            xlabel="epoch", ylabel="loss", yscale="log" if min(self.loss + self.val_loss, default=0) > 0 else "linear"
        )
        axes.xaxis.get_major_locator().set_params(integer=True)
        if self.val_accuracy:
            right = axes.twinx()
            lines += right.plot(epochs, self.val_accuracy, "C2--", marker=marker, label="validation accuracy")
            right.set_ylabel("accuracy")
        axes.legend(handles=lines, loc="center right")
        if path is not None:
            axes.figure.savefig(path)
        return axes.figure
