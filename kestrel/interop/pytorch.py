"""PyTorch modules, through PyTorch's ONNX exporter and Kestrel's ONNX importer."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kestrel.errors import FormatError
from kestrel.extras import require
from kestrel.graph.node import Array
from kestrel.network import Network

if TYPE_CHECKING:
    from kestrel.interop.onnx.reader import Source

TOLERANCE = 1e-4  # of an output's largest value, or absolute where that is below 1
OPSET = 20  # the first with Gelu
EXTRA_ROWS = 3  # beyond the example's; the exporter would take a batch of 1 as fixed


def _outputs(module: Any, arrays: Sequence[Array]) -> list[Array]:
    import torch

    def flattened(result: Any) -> list[Array]:
        if isinstance(result, torch.Tensor):
            return [result.numpy()]
        if not isinstance(result, dict | list | tuple):
            raise TypeError(f"the module must return tensors, got {type(result).__name__}")
        return [
            array for part in (result.values() if isinstance(result, dict) else result) for array in flattened(part)
        ]

    with torch.no_grad():
        return flattened(module(*map(torch.tensor, arrays)))


def _difference(net: Network, module: Any, arrays: Sequence[Array]) -> str | None:
    """How the network's answers differ from the module's, if they do."""
    results = net.run(dict(zip(net.inputs, arrays, strict=True)))
    for (name, got), expected in zip(results.items(), _outputs(module, arrays), strict=True):
        if got.shape != expected.shape:
            return f"{name} has shape {got.shape}, and the module's has {expected.shape}"
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        wrong = ~np.isclose(got, expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
        if wrong.any():
            return f"{name} holds {got[wrong][0]} where the module gives {expected[wrong][0]}"
    return None


def _exported(module: Any, arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Source, bool]:
    """The module as ONNX, and whether that holds for any number of rows: one that branches on it gets a range."""
    import torch
    from onnx_ir.passes.common import NameFixPass

    from kestrel.interop.onnx.reader import Source

    count, tensors = len(_outputs(module, arrays)), tuple(map(torch.tensor, arrays))
    names = ["output"] if count == 1 else [f"output{i}" for i in range(count)]
    free: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axis in zip(tensors, axes, strict=False):
        if axis is not None:
            free[tensor] = {axis: torch.export.Dim.AUTO}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about the exporter's own use of PyTorch
        warnings.filterwarnings("ignore", "The tensor attributes? .*weight")  # and nn.LSTM's and weight_norm's
        try:
            program = torch.export.export(module, tensors, dynamic_shapes=free)
            # Its optimizer would drop biases that are zero, which should still train.
            result = torch.onnx.export(program, output_names=names, opset_version=OPSET, optimize=False, verbose=False)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise FormatError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error
    assert result is not None
    NameFixPass()(result.model)  # a buffer may have the name of an op
    spans = program.range_constraints.values()
    return Source(result.model_proto), bool(spans) and all(span.lower <= 2 and span.upper > 2**62 for span in spans)


def _batch_axes(module: Any, arrays: Sequence[Array]) -> Iterator[list[int | None]]:
    """Where each array's batch may lie: first, or second in a recurrent layer's states and time-major sequences."""
    import torch

    first, *others = arrays
    recurrent = [each for each in module.modules() if isinstance(each, torch.nn.RNNBase)]
    plain = [0 if array.shape[:1] == first.shape[:1] else None for array in arrays]
    yield plain
    if recurrent:
        axis = int(first.ndim == 3 and not recurrent[0].batch_first)
        places = [(array, int(array.ndim == 3)) for array in others]
        axes = [axis, *(at if array.shape[at : at + 1] == (first.shape[axis],) else None for array, at in places)]
        if axes != plain:
            yield axes


def _for_any_batch(module: Any, arrays: Sequence[Array], axes: Sequence[int | None]) -> Network | None:
    """The network with these axes as its batch, if that agrees with the module on more rows and on the example."""
    from kestrel.interop.onnx.importer import import_model, only_rearranges

    generator = np.random.default_rng(0)
    larger = [
        array if axis is None else array.take(range(array.shape[axis] + EXTRA_ROWS), axis, mode="wrap")
        for array, axis in zip(arrays, axes, strict=True)
    ]
    larger = [np.asarray(array + generator.random(array.shape, np.float32)) for array in larger]
    with contextlib.suppress(Exception):  # whatever the cause, the example's own shape is tried next, and reports it
        source, unbounded = _exported(module, larger, axes)
        try:
            net = import_model(source)
        except FormatError as error:
            if not only_rearranges(error):
                raise
            # Attention interleaves the rows with its heads. The graph for one row does not, and is given a batch.
            net = import_model(source, dict.fromkeys(source.input_shapes({})[1], 1))
        if unbounded and not _difference(net, module, larger) and not _difference(net, module, arrays):
            return net
    return None


def from_torch(module: Any, example_input: Any) -> Network:
    """The module in evaluation mode, as a network that is checked against it. The module itself is not changed.

    `example_input` is a tensor or array, or a tuple of them for `forward`'s arguments. Its first axis is the batch
    if the rows are independent, or its second where a recurrent layer has it there; otherwise the network takes
    exactly the example's shape.

    >>> import torch
    >>> module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> from_torch(module, torch.zeros(1, 4)).predict(np.ones((5, 4))).shape
    (5, 2)
    """
    require("torch", "torch", "onnx", "onnxscript")
    import torch

    from kestrel.interop.onnx.importer import import_model
    from kestrel.interop.onnx.recurrent import PROJECTION

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, got {type(module).__name__}")
    if any(isinstance(each, torch.nn.LSTM) and each.proj_size for each in module.modules()):
        raise FormatError(PROJECTION)
    # Hooks such as weight_norm's leave computed tensors as attributes, which PyTorch copies only once detached.
    held = [x for each in module.modules() for x in vars(each).values() if isinstance(x, torch.Tensor)]
    module = copy.deepcopy(module, {id(x): x.detach().clone() for x in held if not x.is_leaf})
    module = module.to("cpu", torch.float32).eval()
    given = example_input if isinstance(example_input, tuple) else (example_input,)
    if integers := [x.dtype for x in given if isinstance(x, torch.Tensor) and not x.is_floating_point()]:
        raise TypeError(f"a network takes real numbers, but the example holds {integers[0]}")
    arrays = [np.array(x.detach().cpu().float().numpy() if isinstance(x, torch.Tensor) else x, "f") for x in given]
    if not arrays or not all(array.size for array in arrays):
        raise ValueError(f"the example is empty: its shapes are {[array.shape for array in arrays]}")
    for axes in _batch_axes(module, arrays) if arrays[0].ndim > 1 else ():
        if net := _for_any_batch(module, arrays, axes):
            return net
    source, _ = _exported(module, arrays, ())
    net = import_model(source, add_batch=all(array.ndim <= 1 for array in arrays))
    if difference := _difference(net, module, arrays):
        raise FormatError(f"the imported network differs from {type(module).__name__} on the example: {difference}")
    return net
