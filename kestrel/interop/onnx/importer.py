"""Lowers an ONNX model to a network, with a batch axis wherever its rows are independent."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kestrel.errors import FormatError
from kestrel.graph import shapes
from kestrel.graph.damage import DAMAGE, cause, refusal
from kestrel.graph.integer_layers import with_integer_ops
from kestrel.graph.model import Graph
from kestrel.graph.node import Node
from kestrel.graph.shapes import BATCH, Shape
from kestrel.interop.batching import Lift, with_batch, with_batch_for_one
from kestrel.interop.onnx import quantized, table
from kestrel.interop.onnx.arithmetic import flags_as_integers
from kestrel.interop.onnx.builder import MAX_LISTED, Builder, Labels, Value
from kestrel.interop.onnx.reader import CLASSES_KEY, Body, Call, Source, dims_advice
from kestrel.interop.simplify import simplify
from kestrel.model import Model
from kestrel.network import Network

REARRANGING = ("Reshape ", "Squeeze ", "Gather ")  # how a file for one row drops its batch axis for a while


def only_rearranges(error: FormatError) -> bool:
    return all(problem.startswith(REARRANGING) for problem in str(error).split("\n  ")[1:])


def _lower_call(b: Builder, call: Call, inputs: list[Value | None]) -> list[Value]:
    rule = table.RULES[call.op]
    attributes = {name: value for name, value in call.attributes.items() if name in rule.attributes}
    if call.op != "DequantizeLinear" and any(isinstance(x, Node) and x in b.level_types for x in inputs):
        raise ValueError(f"it takes quantized values; {quantized.ADVICE}")
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    on_constants = len(arrays) == sum(x is not None for x in inputs)
    if on_constants and call.op not in ("Identity", "If") and any(x.dtype.kind == "U" for x in arrays):
        raise ValueError("it computes with strings, which are supported only as class labels")
    b.output_count = len(call.outputs)
    with np.errstate(all="ignore"):
        result = rule.lower(b, *inputs, **attributes)
    if isinstance(result, Body):
        return _lower_branch(b, result, dict(zip(call.inputs, inputs, strict=True)), len(call.outputs))
    results = (result if isinstance(result, list) else [result])[: b.output_count]
    if any(call.outputs[len(results) :]):
        raise ValueError(f"it has {b.output_count} outputs, and {len(results)} are supported")
    if any(isinstance(x, np.ndarray) and x.dtype == object and x.size > MAX_LISTED for x in results):
        raise ValueError(f"it makes a shape that is longer than the limit of {MAX_LISTED:,}")
    if not on_constants:
        return results
    return [b.folded(value) if isinstance(value, Node) else value for value in results]


def _lower_once(b: Builder, call: Call, inputs: list[Value | None]) -> list[Value]:
    """The same op on the same constants gives the same arrays, so a weight that is rearranged twice stays tied."""
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    if call.op == "If" or len(arrays) < len(inputs) or not any(x.dtype == np.float32 for x in arrays):
        return _lower_call(b, call, inputs)
    operands = [(x.shape, x.tobytes()) if x.dtype == np.int64 and x.size <= MAX_LISTED else id(x) for x in arrays]
    key = (call.op, repr(call.attributes), len(call.outputs), *operands)
    if key not in b.folds:
        b.folds[key] = _lower_call(b, call, inputs), arrays
    return b.folds[key][0]


def _lower_branch(b: Builder, body: Body, outer: Mapping[str, Any], output_count: int) -> list[Value]:
    values = {**{name: outer[name] for name in body.captured}, **body.constants}
    if problems := _lower_calls(b, body, values, set()):
        raise ValueError(f"in its branch, {'; '.join(problems)}")
    if len(body.outputs) != output_count:
        raise ValueError(f"it has {output_count} outputs, and its branch has {len(body.outputs)}")
    return [values[name] for name in body.outputs]


def _lower_calls(b: Builder, body: Body, values: dict[str, Value], refused: set[str]) -> list[str]:
    """Adds every node's results to `values`, and returns the problems. What follows from a refused value is skipped."""
    readers = Counter([name for call in body.calls for name in call.inputs] + body.outputs + body.captured)
    problems = []
    for call in body.calls:
        found = table.unsupported(call)
        if not found and refused.isdisjoint(call.inputs):
            try:
                if unknown := [name for name in call.inputs if name and name not in values]:
                    raise ValueError(f"its input {unknown[0]!r:.80} is not made before it (a cycle, or a missing node)")
                if repeated := [name for name in call.outputs if name and name in values]:
                    raise ValueError(f"its output {repeated[0]!r:.80} is made twice")
                b.sole_reader = bool(call.inputs) and readers[call.inputs[0]] == 1
                results = _lower_once(b, call, [values[name] if name else None for name in call.inputs])
                values.update(zip(call.outputs, results, strict=False))
                continue
            except DAMAGE as error:
                found = [cause(error)]
        problems += [f"{call}: {problem}" for problem in found]
        refused.update(filter(None, call.outputs))
    return problems


def _output(b: Builder, value: Value, boolean: bool) -> Node:
    if isinstance(value, Labels):
        b.set_classes(value.table.tolist())
        return value.indices
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        if not np.array_equal(value, value.astype(np.int32)):
            raise ValueError("it holds integers that do not fit int32")
        return Node.constant(value, "int32")
    return flags_as_integers(b.node(value)) if boolean else b.node(value)


def _network(source: Source, given: Mapping[str, Shape], one_row: bool = False, lift: Lift | None = None) -> Network:
    b = Builder(source.opset or 0, source.elements, one_row)
    bad_inputs = source.input_problems()
    try:
        inputs = {name: Node("input", (), {}, shapes.checked_shape(shape)) for name, shape in given.items()}
        values: dict[str, Value] = {**source.constants, **inputs}
        problems = [*bad_inputs.values(), *_lower_calls(b, source.body, values, set(bad_inputs))]
        outputs = {}
        for name in source.outputs if not problems else ():
            try:
                outputs[name] = _output(b, values[name], name in source.boolean_outputs)
            except DAMAGE as error:
                problems.append(f"output {name!r:.80}: {cause(error) if name in values else 'no node makes it'}")
        if problems:
            raise refusal(problems)
        if lift:
            inputs, outputs = lift(inputs, outputs)
        outputs = simplify(outputs)
        parameters = b.named_parameters(list(outputs.values()))
        labelled = [name for name in outputs if isinstance(values[name], Labels)]
        classes = b.classes or json.loads(source.metadata.get(CLASSES_KEY, "[]"))
        graph = Graph(inputs, outputs, parameters, classes, labelled)
        return Network._of(Model(*with_integer_ops(graph, [b.parameters[node][2] for node in parameters.values()])))
    except FormatError:
        raise
    except DAMAGE as error:
        raise refusal([cause(error)]) from error


def _batch_for_one(shape: Shape, start: int) -> Shape:
    """In place of the first 1 from axis `start` on, or failing that of an earlier one."""
    ones = sorted((axis for axis, dim in enumerate(shape) if dim == 1), key=lambda axis: axis < start)
    return shapes.replaced(shape, ones[0], BATCH) if ones else shape


def _batches_for_one(source: Source, given: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """Where the batch may lie in a file for one row. Recurrent ops have it second, in sequences and in states."""
    first = next(iter(given))
    recurrent = any(call.op in ("LSTM", "GRU") for call in source.calls)
    for axis, others in itertools.product((0, 1) if recurrent else (0,), repeat=2):
        if given[first][axis : axis + 1] == (1,):
            yield {name: _batch_for_one(shape, axis if name == first else others) for name, shape in given.items()}


def import_model(source: Source, dims: Mapping[str, int] | None = None, add_batch: bool = True) -> Network:
    """`dims` gives sizes to free dimensions. With `add_batch`, a model for one row takes any number where it can."""
    given, batch_names = source.input_shapes(dims or {})
    if batch_names:
        try:
            return _network(source, given)
        except FormatError as error:
            try:
                _network(source, {name: shapes.at(shape) for name, shape in given.items()})
            except FormatError:
                raise error from error.__cause__
            advice = f"Its free dimensions are the cause; {dims_advice(batch_names)}"
            raise FormatError(f"{error}\n{advice}") from error.__cause__
    # At one row a graph with a batch is the file's own, and Graph sees to it that other rows get the same treatment.
    with contextlib.suppress(FormatError):
        if add_batch and all(len(shape) <= 1 for shape in given.values()):
            return _network(source, given, lift=with_batch)
        rearranges = False
        for batched in _batches_for_one(source, given) if add_batch else ():
            try:
                return _network(source, batched, one_row=True)
            except FormatError as error:
                rearranges |= only_rearranges(error)
        if rearranges:
            return _network(source, given, lift=with_batch_for_one)
    return _network(source, given)
