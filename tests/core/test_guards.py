"""A plan's buffers lie side by side in an arena, where no sanitizer sees one overrun another.

Here each buffer has bytes of its own, with guards between. All start as NaN, so a result that depends on a guard, or on
what a buffer held before, is spoiled. Under AddressSanitizer, a float kernel may not even read a guard.
"""

import ctypes
import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kestrel as ks
from kestrel.core.forward import Executor
from kestrel.graph import compiler, plan
from kestrel.graph.back_end import BackEnd
from kestrel.graph.placement import align

GUARD = 256  # bytes; the widest panel
NAN = 0xFF  # in every byte


def dense(x):
    h = ks.Dropout(0.1)(ks.gelu(ks.Dense(67)(ks.relu(ks.Dense(131)(x)))))
    h = ks.LayerNorm()(h + ks.tanh(ks.Dense(67)(x)))
    return ks.softmax(ks.Dense(3)(ks.concatenate([h[:, ::-3], ks.log_softmax(h)])))


def convolutional(x):
    h = ks.relu(ks.BatchNorm()(ks.Conv2D(19, 3, padding="same", bias=False)(x)))
    h = ks.MaxPool2D(2, ceil_mode=True)(ks.Conv2D(19, 2, groups=19)(ks.Pad(1, "reflect")(h)))
    h = ks.relu6(ks.Conv2D(5, 1)(h))
    return ks.Dense(3)(ks.concatenate([ks.GlobalMaxPool()(h), ks.Flatten()(ks.AveragePool2D(3, 2, "same")(h))]))


def recurrent(x):
    return ks.LSTM(3)(ks.GRU(17, sequences=True, bidirectional=True)(x))


QUANTIZABLE = [(dense, (523,)), (convolutional, (7, 5, 3))]


def network(build, shape):
    x = ks.Input(shape)
    return ks.Network.from_graph(x, build(x), seed=0)


class Guards:
    """Once this is made, plans keep their buffers apart, and training's programs are watched."""

    def __init__(self, monkeypatch):
        self.plans, self.guards, self.programs = {}, [], []
        make_code = compiler.make_code

        def recorded(made):
            code = make_code(made)
            self.plans[code] = made
            return code

        def apart(sizes, _, alignment):
            return [*itertools.accumulate((align(size, alignment) + GUARD for size in sizes), initial=GUARD)][:-1]

        monkeypatch.setattr(plan, "place", apart)
        monkeypatch.setattr(compiler, "make_code", recorded)
        monkeypatch.setattr(compiler, "_single_op", compiler._single_op.__wrapped__)  # its cache outlives the test
        loops = BackEnd().loops()
        loops = loops._replace(Scorer=self.watched(loops.Scorer), Stepper=self.watched(loops.Stepper))
        monkeypatch.setattr(BackEnd, "loops", lambda _: loops)

    def watched(self, kind):
        def make(code, weights, arena, slots, *rest):
            start = ctypes.addressof((ctypes.c_char * 0).from_buffer(arena.allocate(0)))
            self.programs.append(kind(code, weights, arena, slots, *rest))
            made = self.plans[code]
            for slot in range(slots):
                at, end = start + code.program_bytes(slot), start + code.program_bytes(slot + 1)
                scratch = np.frombuffer((ctypes.c_char * (end - at)).from_address(at), np.uint8)
                scratch[:] = NAN
                for before, after in itertools.pairwise([None, *made.lifetimes]):
                    self.guards.append(scratch[before.offset + before.size if before else 0 : after.offset])
                    if not any(step.out.buffer.itemsize == 1 for step in made.steps):
                        self.tell_sanitizer("poison", self.guards[-1])
            return self.programs[-1]

        return make

    def executor(self, net):
        model = net._model
        return self.watched(Executor)(model.code, model.weights, ks.Arena(model.code.program_bytes(2)), 2)

    def tell_sanitizer(self, verb, guard):
        if os.name == "posix" and (tell := getattr(ctypes.CDLL(None), f"__asan_{verb}_memory_region", None)):
            tell(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(guard.size))

    def intact(self):
        assert self.guards
        for guard in self.guards:
            self.tell_sanitizer("unpoison", guard)
        return all((guard == NAN).all() for guard in self.guards)


def predictions(executor, x):
    """Float64 rows and strided results pass through the plan's own buffers."""
    return [executor.predict(x[:rows], np.empty((rows, 6), np.float32)[:, ::2]) for rows in (1, 2, 7, len(x))]


@pytest.mark.parametrize(("build", "shape"), [*QUANTIZABLE, (dense, (1,)), (recurrent, (3, 5))])
@pytest.mark.native
def test_predicting_and_training_keep_to_their_buffers(isa, rng, monkeypatch, build, shape):
    x, y = np.maximum(rng.normal(size=(103, *shape)), 0), rng.dirichlet(np.ones(3), 103)

    def results(executor_of):
        net = network(build, shape)
        for optimizer in (ks.Adam(0.01), ks.SGD(0.01, momentum=0.9, clip_norm=1.0)):
            net.fit(x, y, optimizer=optimizer, epochs=1, batch_size=51, validation=(x, y), progress=False)
        return [*predictions(executor_of(net), x), *net.gradients(x[:7], y[:7]), net.evaluate(x, y).loss]

    expected, guards = results(lambda net: net), Guards(monkeypatch)
    for found, wanted in zip(results(guards.executor), expected, strict=True):
        assert np.isfinite(found).all()
        assert_array_equal(found, wanted)
    assert {type(program).__name__ for program in guards.programs} == {"Executor", "Scorer", "Stepper"}
    assert guards.intact()


@pytest.mark.parametrize(("build", "shape"), QUANTIZABLE)
@pytest.mark.native
def test_a_quantized_network_keeps_to_its_buffers(integer_isa, rng, monkeypatch, build, shape):
    x = rng.normal(size=(103, *shape))
    expected, guards = predictions(ks.quantize(network(build, shape), x), x), Guards(monkeypatch)
    found = predictions(guards.executor(ks.quantize(network(build, shape), x)), x)
    assert_array_equal(np.concatenate(found), np.concatenate(expected))
    assert guards.intact()


@pytest.mark.parametrize("rows", [64, 512, 640])
@pytest.mark.native
def test_a_thin_product_keeps_to_its_workspace(isa, rng, monkeypatch, set_threads, rows):
    """With one layer no larger product sizes the workspace, and the next slot begins with a guard."""
    set_threads(2)
    guards = Guards(monkeypatch)
    for inputs, outputs in itertools.product((1, 2, 9), (1, 2, 4, 5, 17)):
        ks.Network([inputs, outputs]).trainer(batch_size=rows)(*(rng.normal(size=(rows, n)) for n in (inputs, outputs)))
    assert guards.intact()


def test_the_guards_notice_a_buffer_that_is_one_element_short(monkeypatch):
    guards = Guards(monkeypatch)
    monkeypatch.setattr(guards, "tell_sanitizer", lambda *_: None)
    net = ks.Network([3, 5, 2], seed=0)
    net._model.plan.steps[0].out.buffer.size -= 4
    guards.executor(net).predict(np.ones((net._model.code.rows, 3)))
    assert not guards.intact()
