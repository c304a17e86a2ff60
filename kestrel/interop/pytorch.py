"""PyTorch modules, through PyTorch's ONNX exporter and Kestrel's ONNX importer."""

import contextlib
import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from kestrel.errors import FormatError
from kestrel.graph.node import Array
from kestrel.interop.extras import require
from kestrel.network import Network

TOLERANCE = 1e-4  # of an output's largest value, or absolute where that is below 1
OPSET = 20  # the first with Gelu
CHECKED_ROWS = 3  # beyond the example's


def _outputs(module: Any, arrays: Sequence[Array]) -> list[Array]:
    import torch

    def flattened(result: Any) -> list[Array]:
        if isinstance(result, torch.Tensor):
            return [result.numpy()]
        if not isinstance(result, dict | list | tuple):
            raise TypeError(f"the module must return tensors, got {type(result).__name__}")
        return [array for part in (result.values() if isinstance(result, dict) else result) for array in flattened(part)]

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


def _takes_any_batch(net: Network, module: Any, arrays: Sequence[Array]) -> bool:
    """Whether the two agree on a larger batch of other rows. An example without a batch axis has nothing to check."""
    generator, larger = np.random.default_rng(0), []
    for shape, array in zip(net.inputs.values(), arrays, strict=True):
        if None in shape and len(shape) == array.ndim:
            axis = shape.index(None)
            array = array.take(np.arange(array.shape[axis] + CHECKED_ROWS), axis, mode="wrap")
            array = array + generator.random(array.shape, np.float32)
        larger.append(array)
    try:
        return _difference(net, module, larger) is None
    except (RuntimeError, ValueError, AssertionError, IndexError):  # the module takes only the example's shape
        return False


def from_torch(module: Any, example_input: Any) -> Network:
    """The module in evaluation mode, as a network that is checked against it. The module itself is not changed.

    `example_input` is a tensor or array, or a tuple of them for `forward`'s arguments. Its first axis is the batch
    if the rows are independent; otherwise the network takes exactly the example's shape.

    >>> import torch
    >>> module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> from_torch(module, torch.zeros(1, 4)).predict(np.ones((5, 4))).shape
    (5, 2)
    """
    require("torch", "torch", "onnx", "onnxscript")
    import torch

    from kestrel.interop.onnx.importer import import_model
    from kestrel.interop.onnx.reader import Source

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, got {type(module).__name__}")
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    given = example_input if isinstance(example_input, tuple) else (example_input,)
    if integers := [x.dtype for x in given if isinstance(x, torch.Tensor) and not x.is_floating_point()]:
        raise TypeError(f"a network takes real numbers, but the example holds {integers[0]}")
    arrays = [np.array(x.detach().cpu().float().numpy() if isinstance(x, torch.Tensor) else x, "f") for x in given]
    count = len(_outputs(module, arrays))
    tensors = tuple(map(torch.tensor, arrays))
    free = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x in tensors:
        if tensors[0].ndim > 1 and x.shape[:1] == tensors[0].shape[:1] and len(x) > 1:
            free[x] = {0: torch.export.Dim.AUTO}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about the exporter's own use of PyTorch
        try:
            program = torch.export.export(module, tensors, dynamic_shapes=free)
            names = ["output"] if count == 1 else [f"output{i}" for i in range(count)]
            exported = torch.onnx.export(program, output_names=names, opset_version=OPSET, optimize=False, verbose=False)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise FormatError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error
    assert exported is not None
    source = Source(exported.model_proto)
    example = dict(zip(source.inputs, [array.shape for array in arrays], strict=True))

    # A module that branches on the number of rows is exported for a range of them only.
    unbounded = all(span.lower <= 2 and span.upper > 2**62 for span in program.range_constraints.values())
    net = None
    if unbounded:
        with contextlib.suppress(FormatError):
            net = import_model(source)
    if net is None or not _takes_any_batch(net, module, arrays):
        net = import_model(source, exactly=example)
    if difference := _difference(net, module, arrays):
        raise FormatError(f"the imported network differs from {type(module).__name__} on the example: {difference}")
    return net
