"""What quantizing a network saved, and what it cost."""

from typing import NamedTuple

from kestrel.text import printable, table


class LayerError(NamedTuple):
    """Each error is the root mean square of a difference from the float network, over that of the float value."""

    name: str
    error: float  # at this layer's output, with every layer quantized
    alone: float | None  # at the network's outputs, with only this layer quantized; None if that was not tried


class Report(NamedTuple):
    bytes_before: int  # of weights and other constants
    bytes_after: int
    error: float  # at the network's outputs
    layers: list[LayerError]
    float_layers: list[str]
    samples: int
    outliers: int  # rows of the samples that were left out of the ranges and the errors above
    outlier_error: float | None  # at the outputs, on those rows: they saturate

    @property
    def worst(self) -> str:
        """The layer that loses most, and so the first to try in `keep_float`."""
        return max(self.layers, key=lambda layer: layer.alone or 0).name

    def __str__(self) -> str:
        rows = [[name, f"{error:.2%}", "" if alone is None else f"{alone:.2%}"] for name, error, alone in self.layers]
        outliers = (
            f", and {self.outlier_error:.2%} on {self.outliers:,} outliers, which saturate" if self.outliers else ""
        )
        lines = [
            f"Size: {self.bytes_before:,} -> {self.bytes_after:,} bytes ({self.bytes_after / self.bytes_before:.0%})",
            f"Output error: {self.error:.2%} on {self.samples - self.outliers:,} samples{outliers}",
            *table([["Layer", "Error here", "At the output, alone"], *rows], left=1),
            f"Loses most: {self.worst}",
            *[f"Left in float: {', '.join(self.float_layers)}"] * bool(self.float_layers),
        ]
        return "\n".join(map(printable, lines))
