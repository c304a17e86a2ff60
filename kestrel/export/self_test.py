"""A header's self-test: inputs, and the outputs that the network gives for them in Python."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kestrel.export.interface import Argument
from kestrel.export.source import Source, c_type, function, literal
from kestrel.graph.node import Array

TOLERANCE = 1e-4  # of the largest output, which leaves room for another libm
MIXED_TOLERANCE = 0.05  # where float layers feed int8 ones, a last bit can move a value by a level

Run = Callable[[dict[str, Array]], Mapping[str, Array]]


def _example(argument: Argument, dtype: str, generator: np.random.Generator) -> Array:
    """Real values are positive, which logarithms and roots take too."""
    if dtype == "float32":
        return generator.uniform(0.1, 1, argument.shape).astype(dtype)
    return np.asarray(generator.integers(-128 if dtype == "int8" else 0, 128, argument.shape)).astype(dtype)


def add_check(
    source: Source,
    entry: str,
    run: Run,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument],
    tolerance: float = 0,
    calls: int = 1,
) -> None:
    """Defines check_`entry`, which gives 1 if an output is wrong after that many calls on the same inputs."""
    generator, levels = np.random.default_rng(0), "int8" if entry == "predict_int8" else ""
    examples = {each.name: _example(each, levels or each.dtype, generator) for each in inputs}
    results = [run(examples) for _ in range(calls)][-1]
    passed = [*map(source.array, examples.values()), *(each.identifier for each in outputs), "arena"]
    lines = [f"{c_type(levels or each.dtype)} {each.identifier}[{each.size}];" for each in outputs]
    lines += ["int wrong = 0;", *[f"${entry}({', '.join(passed)});"] * calls]
    for each in outputs:
        expected = np.asarray(results[each.name])
        pair = f"{each.identifier}[i]", f"{source.array(expected)}[i]"
        differs = " != ".join(pair)
        if expected.dtype == np.float32:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)  # a smaller one is mostly cancellation
            differs = f"!$close({', '.join(pair)}, {literal(tolerance * scale)})"
        lines += [f"for (ptrdiff_t i = 0; i < {each.size}; i++)", f"    wrong |= {differs};"]
    source.add(function(f"static int $check_{entry}(void *arena)", [*lines, "return wrong;"]))
