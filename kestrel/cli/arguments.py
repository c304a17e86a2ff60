"""The subcommands, their options and their help."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kestrel import __version__
from kestrel.cli.failure import UsageError

FORMATS = {".safetensors": "kestrel", ".onnx": "onnx", ".h": "c"}

COMMANDS = {  # what each does, and examples
    "info": (
        "show a model's layers, parameters, operations, arena size and instruction set",
        "model.onnx",
        "model.onnx --dim time=100 --json",
    ),
    "predict": (
        "run a model on the rows of .npy, .npz or IDX files",
        "model.safetensors rows.npy -o results.npy",
        "digits.onnx t10k-images-idx3-ubyte.gz --reshape --divide 255 --argmax",
        "policy.onnx obs=obs.npy mask=mask.npy --json",
        "vad.onnx frames.npy --state stateN=state",
    ),
    "bench": (
        "measure a model's latency and throughput",
        "model.tflite",
        "model.onnx rows.npy --batch 1,32,4096 --threads 1",
    ),
    "quantize": (
        "make an int8 copy of a model, with ranges from sample rows",
        "model.onnx samples.npy -o small.safetensors",
        "model.onnx samples.npy --keep-float dense0 -o small.h",
    ),
    "convert": (
        "write a model in Kestrel's format, as ONNX or as a C header",
        "model.tflite -o model.safetensors",
        "model.safetensors -o model.onnx",
        "policy.onnx -o policy.h --name policy",
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _number(kind: type, wanted: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if fits(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


_count = _number(int, "a whole number from 1 up", lambda n: 0 < n < 2**63)
_seconds = _number(float, "a number above 0", lambda x: 0 < x < math.inf)
_offset = _number(float, "a finite number", math.isfinite)
_divisor = _number(float, "a finite number other than 0", lambda x: math.isfinite(x) and x != 0)


def _add_pairs(group: Any, option: str, form: str, parse: Callable[[str], Any], meaning: str) -> None:
    """An option that may be repeated, and gives a dict. Where the form is [NAME=]VALUE, the name may be None."""

    class Collect(argparse.Action):
        def __call__(self, parser: Any, options: argparse.Namespace, text: Any, _: str | None = None) -> None:
            name, equals, value = text.rpartition("=")
            found, key = getattr(options, self.dest), name if equals else None
            try:
                if not equals and not form.startswith("["):
                    raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
                if key in found:
                    raise argparse.ArgumentTypeError(f"it is given twice{f' for {name!r}' * bool(equals)}")
                setattr(options, self.dest, found | {key: parse(value)})
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from None

    group.add_argument(option, action=Collect, default={}, metavar=form, help=meaning)


def _add_data(parser: _Parser, count: str, meaning: str) -> None:
    group = parser.add_argument_group("data", "Nothing is reshaped or rescaled unless an option says so.")
    group.add_argument(
        "data",
        nargs=count,
        default=[],
        metavar="[INPUT=]FILE",
        help=f"{meaning}: .npy, .npz or IDX, which may be gzipped. For several inputs, give a file for each, or one "
        ".npz with their names as keys",
    )
    _add_pairs(group, "--key", "[INPUT=]KEY", str, "the array to take from a .npz")
    group.add_argument("--reshape", action="store_true", help="give each row the input's shape, as 28x28 to 784")
    _add_pairs(group, "--subtract", "[INPUT=]X", _offset, "subtract X from every value, before any --divide")
    _add_pairs(group, "--divide", "[INPUT=]X", _divisor, "divide every value by X, as 255 for pixels")


def _add_state(parser: _Parser, meaning: str) -> None:
    _add_pairs(parser, "--state", "OUTPUT=INPUT", str, f"feed this output back to this input, from zeros: {meaning}")


def _add_destination(parser: _Parser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=f"ends in {', '.join(FORMATS)}")
    parser.add_argument("--to", choices=FORMATS.values(), help="the format, for a file with another ending")
    parser.add_argument("--name", help="starts every identifier in a C header (default: model)")


def _examples(lines: Sequence[str]) -> str:
    return "examples:" + "".join(f"\n  kestrel {line}" for line in lines)


def make_parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="kestrel",
        description="Inspect, run, time, quantize and convert Kestrel, ONNX and TFLite models.",
        epilog=_examples([f"{name} {first}" for name, (_, first, *_) in COMMANDS.items()]),
    )
    top.add_argument("--version", action="version", version=f"kestrel {__version__}")
    commands = top.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def command(name: str, usage: str) -> _Parser:
        purpose, *examples = COMMANDS[name]
        parser = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=_examples([f"{name} {example}" for example in examples]),
            usage=f"%(prog)s {usage} [options]",
        )
        parser.add_argument("model", metavar="MODEL", help="a Kestrel, ONNX or TFLite file")
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        _add_pairs(parser, "--dim", "NAME=SIZE", _count, "the size of one of an ONNX file's free dimensions")
        return parser

    command("info", "MODEL")

    predict = command("predict", "MODEL [INPUT=]FILE ...")
    _add_data(predict, "+", "a row, or many")
    predict.add_argument("-o", "--output", metavar="FILE", help=".npy, .npz or .csv (default: print CSV)")
    predict.add_argument("--select", action="append", default=[], metavar="OUTPUT", help="give only these outputs")
    predict.add_argument("--argmax", action="store_true", help="give the index of each row's largest value")
    _add_state(predict, "the rows are then the frames of one sequence")

    bench = command("bench", "MODEL [[INPUT=]FILE ...]")
    _add_data(bench, "*", "rows to time it on, in place of random ones")
    bench.add_argument(
        "--batch",
        type=lambda text: [_count(size) for size in text.split(",")],
        action="extend",
        metavar="N[,N...]",
        help="rows in a call (default: 1,32)",
    )
    bench.add_argument("--seconds", type=_seconds, default=1.0, metavar="S", help="for each batch size (default: 1)")
    bench.add_argument("--threads", type=_count, metavar="N", help="the most that a call uses (default: the cores)")

    quantize = command("quantize", "MODEL [INPUT=]FILE ... -o FILE")
    _add_data(quantize, "+", "rows like those that the model will see")
    _add_destination(quantize)
    quantize.add_argument("--keep-float", action="append", default=[], metavar="LAYER", help="leave this one in float")
    quantize.add_argument(
        "--rows", type=_count, default=4096, metavar="N", help="of more rows, take N at random (default: 4096)"
    )
    _add_state(quantize, "the rows are then frames, and the states that they lead to are sampled too")

    convert = command("convert", "MODEL -o FILE")
    _add_destination(convert)
    _add_state(convert, "a C header then carries it from call to call")
    convert.add_argument("--trainable", action="store_true", help="give a C header a training step")
    convert.add_argument("--loss", help="for that step (default: as in fit)")
    convert.add_argument("--no-checkpoint", action="store_true", help="leave out the optimizer's state")
    return top
