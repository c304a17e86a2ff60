"""From nodes to a plan for any target, and to code and results on the CPU."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from kestrel.core.arena import ALIGNMENT, Arena
from kestrel.core.forward import Executor
from kestrel.core.pool import cores, threads
from kestrel.core.program import Code, Weights
from kestrel.graph import passes, shapes
from kestrel.graph.encode import Encoded
from kestrel.graph.integer_lowering import IntegerLowering
from kestrel.graph.lowering import Lowering
from kestrel.graph.modes import fold_batch_norms
from kestrel.graph.node import OPS, Array, Node
from kestrel.graph.plan import Plan, Roots
from kestrel.graph.storage import IntegerGeometry, Target, WeightLayout
from kestrel.graph.transposes import sink_transposes
from kestrel.kernels import table

FOLDED_SIZE = 4096  # elements that folding may make from smaller constants; more would only move work into memory
TILE_ROWS = 96  # a multiple of every kernel's height, and enough arithmetic to hide reading the weights
TILE_ELEMENTS = 2**19  # in a tile's widest value, so that very wide rows take fewer to a tile
IMAGE_TILE_ELEMENTS = 2**16  # an image's own pixels make a product tall, so fewer will do, and they stay in cache

INPUT_NAMES = "01234"  # for one op
NO_WEIGHTS = Weights(Arena(0).allocate(0))


@functools.cache
def _cpu_target(isa: str, integer_isa: str) -> Target:
    lanes, panel, depth = table.geometry(isa)
    kernels = frozenset(name.lower() for name in table.Function.__members__)
    return Target(
        isa,
        int(ALIGNMENT),
        lanes,
        panel,
        kernels,
        int(table.MAX_STAGES),
        depth,
        IntegerGeometry(integer_isa, *table.integer_geometry(integer_isa)),
    )


def cpu_target() -> Target:
    return _cpu_target(table.isa(), table.integer_isa())


def slot_count() -> int:
    """How many threads to plan scratch for. Pages of scratch that no thread touches are never resident."""
    return max(cores(), threads())


def tile_rows(nodes: Sequence[Node]) -> int:
    widest = max((shapes.size(node.shape) for node in nodes if node.batch_axis is not None), default=TILE_ELEMENTS)
    images = any(node.op in ("conv", "depthwise", "integer_conv", "integer_depthwise") for node in nodes)
    return max(1, min(TILE_ROWS, (IMAGE_TILE_ELEMENTS if images else TILE_ELEMENTS) // widest))


def fold_constants(roots: Sequence[Node]) -> list[Node]:
    """Run every op whose inputs are all constant now, on the executor that would have run it later."""

    def rule(node: Node, _: Node) -> Node:
        if (
            not node.inputs
            or node.op in ("broadcast", "patches")
            or any(source.op != "constant" for source in node.inputs)
        ):
            return node
        if shapes.size(node.shape) > max(FOLDED_SIZE, sum(source.array.size for source in node.inputs)):
            return node
        return Node.constant(run_op(node, [source.array for source in node.inputs]), node.dtype)

    return passes.rewrite(roots, rule)


def make_plan(
    inputs: Mapping[str, Node],
    output_names: Sequence[str],
    roots: Roots,
    weights: WeightLayout,
    target: Target,
    rows: int,
    back_end: type[Lowering] = IntegerLowering,
) -> Plan:
    nodes = sink_transposes(list(itertools.chain(*roots)))
    nodes = passes.expand(fold_batch_norms(nodes) if roots.outputs else nodes, target.kernels)
    nodes = passes.share_duplicates(fold_constants(nodes))
    fused = iter(back_end.fused(nodes, target, rows))
    roots = Roots(*([next(fused) for _ in part] for part in roots))
    return Plan(inputs, output_names, roots, weights, target, rows, back_end)


def make_code(plan: Plan) -> Code:
    return Code(Encoded(plan))


def make_executor(code: Code, weights: Weights = NO_WEIGHTS, slots: int = 1) -> Executor:
    return Executor(code, weights, Arena(code.program_bytes(slots)), slots)


SMALL_PROGRAM = 2**16  # bytes; a larger one takes its memory for one call, so that the cache holds none of it


@functools.lru_cache(maxsize=512)
def _single_op(
    op: str, attributes: tuple[tuple[str, object], ...], signature: tuple[tuple[shapes.Shape, str], ...], target: Target
) -> tuple[Code, Executor | None]:
    inputs = {INPUT_NAMES[i]: Node("input", (), {}, shape, dtype) for i, (shape, dtype) in enumerate(signature)}
    first, *others = inputs.values()
    roots = Roots([first.apply(op, *others, **dict(attributes))])
    code = make_code(make_plan(inputs, ["result"], roots, WeightLayout((), (), target), target, 1))
    return code, make_executor(code) if code.program_bytes(1) <= SMALL_PROGRAM else None


def run_op(node: Node, arrays: Sequence[Array]) -> Array:
    """The value of one node that has no batch axis, from the values of its inputs."""
    reference = OPS[node.op].reference
    # Moving elements, and arithmetic on integers, are exact, so NumPy gives what the kernels would.
    if reference and (OPS[node.op].takes != "float32" or node.op == "quantize"):
        return np.array(reference(*arrays, **node.attributes), node.dtype)
    signature = tuple([(source.shape, source.dtype) for source in node.inputs])
    code, executor = _single_op(node.op, tuple(node.attributes.items()), signature, cpu_target())
    executor = executor or make_executor(code, slots=threads())
    return executor.run(dict(zip(INPUT_NAMES, arrays, strict=False)))["result"]
