"""Puts a header together. The arena holds any trainable weights, then any state, and then the plans' scratch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kestrel.core.forward import Executor
from kestrel.export import interface, self_test
from kestrel.export.entries import Entries
from kestrel.export.kernels import FLOAT_PRELUDE, PRELUDE
from kestrel.export.lowering import TARGET
from kestrel.export.source import Source, c_type, function
from kestrel.export.steps import StepPrinter
from kestrel.graph import shapes
from kestrel.graph.placement import align
from kestrel.graph.plan import Plan
from kestrel.network import Network
from kestrel.objective import Objective

WORD = 4  # bytes in an element of the weights or the state


def _unless(macro: str, text: str) -> str:
    return f"#ifndef @{macro}\n{text}#endif\n"


def _each_of(count: int) -> str:
    return f"for (ptrdiff_t i = 0; i < {count}; i++)"


def _copy(to: str, source: str, count: int) -> list[str]:
    """Between the C expressions for element i."""
    return [_each_of(count), f"    {to} = {source};"]


class Header:
    def __init__(
        self, net: Network, state: Mapping[str, str], trained: Sequence[str], objective: Objective | None
    ) -> None:
        graph = net._model.graph
        self._net, self._state, self._objective, self._source = net, state, objective, Source()
        self._entries = Entries(graph, dict(zip(graph.parameters, net.get_weights(), strict=True)), trained)
        self._integer = None if state else self._entries.predict_int8()
        self._inputs = interface.arguments("input", {k: x for k, x in graph.inputs.items() if k not in state.values()})
        self._outputs = interface.arguments("output", {k: x for k, x in graph.outputs.items() if k not in state})
        self._targets = interface.arguments(
            "target", {k: graph.outputs[k] for k, _ in objective.losses} if objective else {}
        )
        self._prototypes: list[str] = []

        # A step may write the next state before another has read the last, so the two lie apart.
        self._state_start = self._entries.layout.size // WORD
        self._state_size = sum(shapes.size(graph.outputs[name].shape) for name in state)
        self._scratch = WORD * (self._state_start + 2 * self._state_size)
        self._arena_bytes = max(self._scratch, TARGET.alignment)  # C has no empty arrays

    def _define(self, comment: str, signature: str, lines: Sequence[str]) -> None:
        """A public function."""
        self._prototypes.append(f"/* {comment} */\n{signature};\n")
        used = set(re.findall(r"\w+", " ".join(lines)))
        unused = [f"(void){name};" for name in re.findall(r"(\w+)[,)]", signature) if name not in used]
        self._source.add(function(signature, [*unused, *lines]))

    def _calls(self, plan: Plan, ports: Sequence[str]) -> list[str]:
        self._arena_bytes = max(self._arena_bytes, self._scratch + plan.scratch_bytes)
        return [StepPrinter(self._source, plan, ports, self._scratch, step).call() for step in plan.steps]

    def _predict_int8(self, plan: Plan) -> None:
        listed = [*self._inputs, *self._outputs]
        self._define(
            "On levels, with no floating point. A real value is SCALE * (level - ZERO_POINT).",
            f"void $predict_int8({', '.join(each.declared('int8') for each in listed)}, void *arena)",
            self._calls(plan, [each.identifier for each in listed]),
        )

    def _predict(self) -> None:
        plan, listed = self._entries.predict(), [*self._inputs, *self._outputs]
        inputs, outputs = ({each.name: each.identifier for each in side} for side in (self._inputs, self._outputs))
        start = self._state_start
        for output, source in self._state.items():
            node = self._entries.graph.outputs[output]
            inputs[source], outputs[output] = (
                f"({c_type(node.dtype)} *)arena + {offset}" for offset in (start, start + self._state_size)
            )
            start += shapes.size(node.shape)
        lines = self._calls(plan, [*(inputs[x.name] for x in plan.inputs), *(outputs[x.name] for x in plan.outputs)])
        if self._state:
            size = WORD * self._state_size
            lines += _copy(self._state_byte(0), self._state_byte(size), size)
        self._define(
            "One frame. The state is carried in the arena."
            if self._state
            else f"On real values. The arena {'holds the weights' if self._objective else 'may be uninitialised'}.",
            f"void $predict({', '.join(each.declared() for each in listed)}, void *arena)",
            lines,
        )

    def _state_byte(self, offset: int) -> str:
        offset += WORD * self._state_start
        return f"((unsigned char *)arena)[{f'{offset} + ' if offset else ''}i]"

    def _init(self) -> None:
        if self._state:
            comment, lines = "Sets the state to zeros.", _copy(self._state_byte(0), "0", WORD * self._state_size)
        else:
            comment, initial = "Copies the exported weights to the front of the arena.", self._entries.initial
            lines = _copy("((float *)arena)[i]", f"{self._source.array(initial)}[i]", initial.size)
        self._define(f"{comment} Call it first.", "void $init(void *arena)", lines)

    def _train_step(self, objective: Objective) -> None:
        plan, listed = self._entries.train_step(objective), [*self._inputs, *self._targets]
        calls = self._calls(plan, [*(each.identifier for each in listed), "&rate", "&cost"])
        gradients, updates = calls[: plan.backward_end], calls[plan.backward_end :]
        # A saturated activation gives an infinite input a finite cost, but not a finite gradient.
        guards = ["if (!isfinite(rate))", "    return NAN;"]
        for each in listed:
            guards += [_each_of(each.size), f"    if (!isfinite({each.identifier}[i]))", "        return NAN;"]
        update = ["if (!isfinite(cost))", "    return cost;", *updates, "return cost;"]
        self._define(
            "One step of SGD on one row. Returns the cost before it; if that is not finite, the weights are kept.",
            f"float $train_step({', '.join(each.declared() for each in listed)}, float rate, void *arena)",
            ["float cost;", *guards, *gradients, *update],
        )

    def _self_test(self) -> str:
        net, source, ends = self._net, self._source, (self._inputs, self._outputs)
        mixed = self._entries.graph.quantized and not self._entries.predict_int8()
        tolerance = self_test.MIXED_TOLERANCE if mixed else self_test.TOLERANCE
        state = interface.arguments("state", {name: self._entries.graph.inputs[name] for name in self._state.values()})
        carried = {each.name: np.zeros(each.shape, each.dtype) for each in state}

        def run(inputs: dict[str, Any]) -> Mapping[str, Any]:
            results = Executor.run(net, inputs | carried)  # which leaves class indices as they are
            carried.update({old: results[new] for new, old in self._state.items()})
            return results

        text, lines = "", ["wrong |= $check_predict(arena);"]
        if self._integer:
            self_test.add_check(source, "predict_int8", net.predict_int8, *ends)
            text, lines = (
                source.take() + "\n",
                ["wrong |= $check_predict_int8(arena);", "#ifndef @NO_FLOAT", *lines, "#endif"],
            )
        self_test.add_check(source, "predict", run, *ends, tolerance, calls=2 if self._state else 1)
        text += self._float_only(source.take())
        reset = ["$init(arena);"] if self._scratch else []
        self._define(
            "Returns 0 if embedded inputs give Python's outputs, which it holds on the stack."
            + " It resets the arena." * len(reset),
            "int $self_test(void *arena)",
            ["int wrong = 0;", *reset, *lines, *reset, "return wrong;"],
        )
        return f"{text}\n{source.take()}"

    def _float_only(self, text: str) -> str:
        return _unless("NO_FLOAT", text) if self._integer else text

    def text(self, name: str) -> str:
        source, parts = self._source, []
        if self._integer:
            self._predict_int8(self._integer[0])
            parts.append(source.take())
        if self._scratch:
            self._init()
        self._predict()
        if self._objective:
            self._train_step(self._objective)
        parts.append(self._float_only(FLOAT_PRELUDE + source.take()))
        flash_bytes = source.flash_bytes
        parts.append(_unless("NO_SELF_TEST", self._self_test()))

        ends = self._integer[1] if self._integer else None
        arena_bytes = align(self._arena_bytes, TARGET.alignment)
        constants = [
            *interface.constants("input", self._inputs, ends.input_scales if ends else {}),
            *interface.constants("output", self._outputs, ends.output_scales if ends else {}),
            *(interface.constants("target", self._targets, {}) if self._objective else []),
            *[f"#define @WEIGHT_COUNT {self._state_start}"] * bool(self._objective),
            f"#define @ARENA_BYTES {arena_bytes}",
            f"#define @ARENA_ALIGNMENT {TARGET.alignment}",
        ]
        options = "@NO_SELF_TEST leaves out the self-test" + ", and @NO_FLOAT all floating point" * bool(ends)
        listed, classes = [*self._inputs, *self._outputs, *self._targets], self._net._model.graph.classes
        sections = [
            interface.opening_comment(listed, classes, flash_bytes, arena_bytes),
            "#ifndef @INCLUDED\n#define @INCLUDED\n\n#include <stdint.h>\n",
            "\n".join(constants) + "\n",
            '#ifdef __cplusplus\nextern "C" {\n#endif\n',
            *self._prototypes,
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
            f"/* Defining {options}. */",
            "#if defined(@IMPLEMENTATION) && !defined(@IMPLEMENTED)\n#define @IMPLEMENTED\n\n#include <stddef.h>\n",
            PRELUDE,
            *parts,
            "#endif\n",
        ]
        return "\n".join(sections).replace("$", f"{name}_").replace("@", f"{name.upper()}_")
