"""A changed file is refused with a FormatError, or gives an array or a network that works."""

import contextlib
import copy
import functools
import gzip
import pickle
import re

import numpy as np
import pytest

import kestrel as ks
from kestrel.core.forward import Executor
from kestrel.graph import shapes

from . import formats
from .expected import Expected, batch_first
from .mutations import mutate_bytes, mutate_tree, pick

pytestmark = pytest.mark.native

MOST_VALUES = 2**22  # for one row; a valid network with more can take longer to run than a case may


class Mutants:
    def __init__(self, kind, path):
        self.kind, self.path = kind, path
        self.valid = functools.cache(lambda number: kind.valid(number, path))

    def write(self, number):
        """Three files in four have changed fields, and the others changed bytes."""
        rng, on_bytes = np.random.default_rng(number), number % 4 == 0
        # Neighbouring cases share their valid files, which take longer to make than to change.
        first, second = np.random.default_rng([number // 8, 1]).integers(self.kind.count, size=2).tolist()
        valid, donor = pick(rng, [(self.valid(first), self.valid(second)), (self.valid(second), self.valid(first))])
        for _ in range(100):
            tree = copy.deepcopy(valid)
            with contextlib.suppress(Exception):  # the format cannot hold such a tree
                for _ in range(0 if on_bytes else pick(rng, (1, 1, 2, 3))):
                    mutate_tree(rng, tree, donor)
                self.kind.write(tree, self.path)
                break
        else:
            pytest.fail("no changed tree could be written")
        if on_bytes:
            self.path.write_bytes(mutate_bytes(rng, self.path.read_bytes()))


def use(net):
    """It predicts, exactly where nothing rounds; gives the same after a round trip; and trains or says why not."""
    assert net.summary()
    if sum(shapes.size(node.shape) for node in net._model.graph.nodes) > MOST_VALUES:
        return "too large to run"
    rng, graph = np.random.default_rng(0), net._model.graph
    x = {name: rng.standard_normal(shapes.at(node.shape, 2), np.float32) for name, node in graph.inputs.items()}
    y = Executor.run(net, x)  # which leaves class indices as they are
    assert {name: value.shape for name, value in y.items()} == {
        name: shapes.at(node.shape, 2) for name, node in graph.outputs.items()
    }
    with np.errstate(all="ignore"):
        expected = Expected(net, x, 2)
    for name, (wanted, slack) in expected.outputs.items():  # changed weights leave no bound on the rounding of floats
        np.testing.assert_array_equal(batch_first(y[name], graph.outputs[name], 2)[slack == 0], wanted[slack == 0])
    np.testing.assert_equal(pickle.loads(pickle.dumps(net)).run(x), net.run(x))
    if net._model.run:
        with contextlib.suppress(ValueError, ks.DivergenceError):
            net.fit(x, y, epochs=1, progress=False)
    return "ran"


def model_case(kind, path):
    mutants = Mutants(kind, path)

    def case(number):
        mutants.write(number)
        try:
            net = ks.load(path)
        except ks.FormatError as error:
            assert re.match(rf"cannot load {re.escape(str(path))}: \w", str(error))
            return "refused"
        return use(net)

    return case


def test_idx(fuzz, tmp_path):
    mutants = Mutants(formats.Idx(), tmp_path / "array")

    def case(number):
        mutants.write(number)
        try:
            array = ks.datasets.read_idx(mutants.path)
        except ks.FormatError:
            return "refused"
        data = mutants.path.read_bytes()
        data = gzip.decompress(data) if data[0] else data
        assert array.astype(array.dtype.newbyteorder(">")).tobytes() == data[4 + 4 * array.ndim :]
        return "read"

    fuzz(case, 200)


def test_kestrel(fuzz, tmp_path):
    fuzz(model_case(formats.Kestrel(), tmp_path / "model.safetensors"), 48)


def test_onnx(fuzz, tmp_path):
    pytest.importorskip("onnx")
    fuzz(model_case(formats.Onnx(), tmp_path / "model.onnx"), 120)


def test_tflite(fuzz, tmp_path):
    pytest.importorskip("ai_edge_litert")
    fuzz(model_case(formats.Tflite(), tmp_path / "model.tflite"), 120)
