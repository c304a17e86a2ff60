"""The Triton functions that generated kernels call.

They use only what Triton's interpreter also has, so that the code which is tested with no GPU is the code that runs.
"""

import triton
import triton.language as tl

from kestrel.core.records import Field
from kestrel.kernels.table import Rule

DESCENT, NESTEROV, ADAM = (tl.constexpr(int(rule)) for rule in (Rule.DESCENT, Rule.NESTEROV, Rule.ADAM))
RATE, DECAY, SHRINK, BETA1, BETA2, REST1, REST2, EPSILON, CORRECTION2, DECAY_BIASES, BATCH, KEYS = (
    tl.constexpr(int(field)) for field in Field
)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero, where exp(x) - 1 cancels, Taylor's series."""
    series = tl.fma(x, tl.fma(x, tl.fma(x, 1 / 5040, 1 / 720), 1 / 120), 1 / 24)
    series = tl.fma(x * x, tl.fma(x, tl.fma(x, series, 1 / 6), 1 / 2), x)
    return tl.where(tl.abs(x) < 0.4, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The ratio puts back what rounding 1 + x lost."""
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * tl.where(u > 1e6, 1, x / (u - 1)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    less_one = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, less_one, -less_one) / (less_one + 2)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """C's powf, through double."""
    size = tl.exp(y.to(tl.float64) * tl.log(tl.abs(x).to(tl.float64))).to(tl.float32)
    size = tl.where((y == 0) | ((tl.abs(x) == 1) & (y == y)) | (x == 1), 1, size)
    whole = tl.floor(y) == y
    negated = whole & (tl.floor(y * 0.5) * 2 != y) & (x.to(tl.int32, bitcast=True) < 0)
    return tl.where((x < 0) & (x > float("-inf")) & ~whole, float("nan"), tl.where(negated, -size, size))


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Triton's own maximum passes over a NaN."""
    return tl.max(x, axis) + tl.sum(tl.where(x == x, 0, x), axis)


@triton.jit
def noise(position: tl.tensor, record: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    """The CPU's numbers, from kernels/elementwise.pxi, so that dropout drops the same units."""
    first = tl.load(record + KEYS + 2 * stream).to(tl.uint32, bitcast=True)
    second = tl.load(record + KEYS + 2 * stream + 1).to(tl.uint32, bitcast=True)
    bits = (position.to(tl.uint32) + first) * 0x9E3779B1
    bits = (bits ^ (bits >> 16) ^ second) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return ((bits ^ (bits >> 16)) >> 8 | 1).to(tl.float32) * (1 / (1 << 24))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def tally(total: tl.tensor, cost: tl.tensor, record: tl.tensor, halt: tl.tensor) -> None:
    """Add to a total that is this program's alone. `halt` becomes twice the first batch whose cost is not finite."""
    tl.store(total, tl.load(total) + cost)
    if not _finite(cost):
        tl.atomic_min(halt, 2 * tl.load(record + BATCH))


@triton.jit
def running(record: tl.tensor, halt: tl.tensor) -> tl.tensor:
    """Whether this batch may change weights, as a tile of one element."""
    return tl.load(halt) + tl.zeros((1, 1), tl.int32) > 2 * tl.load(record + BATCH)


@triton.jit
def _coefficient(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(record + field).to(tl.float32, bitcast=True)


@triton.jit
def update(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
    gradient: tl.tensor,
    record: tl.tensor,
    halt: tl.tensor,
    rule: tl.constexpr,
    is_matrix: tl.constexpr,
) -> None:
    """The step in kernels/update.pxi. A weight that would not be finite stays, and `halt` becomes 2 * batch + 1.

    So every update of a batch makes the same choice, whichever of them has run already.
    """
    decays = (tl.load(record + DECAY_BIASES) | is_matrix).to(tl.float32)
    old = tl.load(weights, mask, 0.0)
    direction = gradient + old * (_coefficient(record, DECAY) * decays)
    new = old
    if rule == ADAM:
        velocity = tl.load(first, mask, 0.0) * _coefficient(record, BETA1) + direction * _coefficient(record, REST1)
        variance = tl.load(second, mask, 0.0) * _coefficient(record, BETA2)
        variance += direction * _coefficient(record, REST2) * direction
        direction = velocity / (
            tl.sqrt_rn(variance) * _coefficient(record, CORRECTION2) + _coefficient(record, EPSILON)
        )
        new = old - old * (_coefficient(record, SHRINK) * decays) + variance * 0
    elif rule != DESCENT:
        velocity = tl.load(first, mask, 0.0) * _coefficient(record, BETA1) + direction
        direction = velocity * _coefficient(record, BETA1) + direction if rule == NESTEROV else velocity
    new -= direction * _coefficient(record, RATE)
    sound = _finite(new)
    tl.debug_barrier()  # in a small tile several threads read each element
    tl.store(weights, new, mask & sound)
    if rule != DESCENT:
        tl.store(first, velocity, mask & sound)
    if rule == ADAM:
        tl.store(second, variance, mask & sound)
    if tl.max((mask & ~sound).to(tl.int32)) > 0:
        tl.atomic_min(halt, 2 * tl.load(record + BATCH) + 1)
