"""The exceptions that are Kestrel's own, and those that the CPU and the GPU both raise."""

import math


class FormatError(ValueError):
    """A file is damaged, truncated, too new or of a kind that Kestrel does not read."""


class DivergenceError(FloatingPointError):
    """Training stopped because the cost or a weight was about to leave the float32 range."""


def divergence(epoch: int, batch: int, cost: float, rate: float) -> DivergenceError:
    """The epoch and the batch count from 0. A finite cost means that the update was at fault."""
    cause = "an update overflowed" if math.isfinite(cost) else f"the cost became {cost}"
    return DivergenceError(
        f"training diverged in epoch {epoch + 1}, at batch {batch + 1}: {cause}. The weights are still finite. Start "
        f"again with a lower learning rate, such as {rate / 10:.3g}, or scale the data"
    )


def too_many_rows(count: int, most: int) -> ValueError:
    return ValueError(
        f"x has {count} rows, but this trainer was planned for at most {most}; make one with a larger batch_size"
    )
