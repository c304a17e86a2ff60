"""Every ONNX op that can be imported. `python -m kestrel.interop.onnx.table` prints the documentation's table."""

from kestrel.interop.onnx import arithmetic, dense, movement, quantized, recurrent, windows
from kestrel.interop.onnx.builder import RULES, Rule
from kestrel.interop.onnx.reader import Call

# Importing the modules fills the table.
__all__ = ["RULES", "arithmetic", "dense", "markdown", "movement", "quantized", "recurrent", "unsupported", "windows"]

# Attributes that are true or false. Runtimes disagree on what any other number means.
FLAGS = dict.fromkeys(
    (
        *("allowzero", "ceil_mode", "count_include_pad", "fmod", "keepdims", "linear_before_reset"),
        *("noop_with_empty_axes", "select_last_index", "transA", "transB"),
    ),
    (0, 1),
)


def unsupported(call: Call) -> list[str]:
    """What is wrong with a node, as far as its op and attributes show."""
    if call.op not in RULES:
        other_form = any(word in call.op for word in quantized.OTHER_FORMS)
        return ["the op is not supported" + f"; {quantized.ADVICE}" * other_form]
    rule = RULES[call.op]
    only = {name: FLAGS[name] for name in rule.attributes if name in FLAGS} | dict(rule.only)
    return [
        f"{name}={value!r:.40} is not supported" if name in only else f"the attribute {name} is not supported"
        for name, value in call.attributes.items()
        if (value not in only[name] if name in only else name not in rule.attributes)
    ]


def _limits(rule: Rule) -> str:
    choices = [f"`{name}` is {' or '.join(map(str, values))}" for name, values in rule.only.items()]
    return "; ".join(filter(None, [rule.note, *choices])) or "none"


def markdown() -> str:
    groups: dict[str, list[str]] = {"none": []}
    for op in sorted(RULES):
        groups.setdefault(_limits(RULES[op]), []).append(op)
    return "\n".join(
        ["| Ops | Limits |", "|---|---|", *(f"| {', '.join(ops)} | {key} |" for key, ops in groups.items())]
    )


if __name__ == "__main__":
    print(markdown())
