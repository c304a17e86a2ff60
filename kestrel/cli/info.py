"""`kestrel info`: what a model holds, and what it takes to run."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from kestrel.cli.files import load_model
from kestrel.cli.printing import as_json, lines
from kestrel.graph import shapes
from kestrel.loading import format_of
from kestrel.network import Network
from kestrel.summary import multiply_adds, rows_of
from kestrel.text import shape_text

FORMAT_NAMES = {"kestrel": "Kestrel", "onnx": "ONNX", "tflite": "TFLite"}


def _ports(net: Network) -> dict[str, dict[str, dict[str, Any]]]:
    ports: dict[str, dict[str, dict[str, Any]]] = {
        role: {name: {"shape": shape} for name, shape in ends.items()}
        for role, ends in (("inputs", net.inputs), ("outputs", net.outputs))
    }
    with contextlib.suppress(ValueError):  # only a fully integer network has scales
        for role, scales in (("inputs", net.input_scales), ("outputs", net.output_scales)):
            for name, (scale, zero_point) in scales.items():
                ports[role][name] |= {"scale": scale, "zero_point": zero_point}
    return ports


def _port_line(role: str, name: str, port: dict[str, Any]) -> str:
    levels = f", as int8 with scale {port['scale']:.6g} and zero point {port['zero_point']}" if "scale" in port else ""
    return f"{role[:-1].capitalize()}: {name} {shape_text(port['shape'])}{levels}"


def run(options: Namespace) -> Iterable[str]:
    net = load_model(options)
    model, ports = net._model, _ports(net)
    graph, kind, size = model.graph, format_of(options.model), os.path.getsize(options.model)
    if not options.json:
        return lines(
            f"{options.model}: {FORMAT_NAMES[kind]}, {size:,} bytes",
            *(_port_line(role, name, port) for role in ports for name, port in ports[role].items()),
            *[f"Classes: {', '.join(map(str, graph.classes))}"] * bool(graph.classes),
            "",
            *net.summary().splitlines(),
        )
    rows = rows_of(model)
    return as_json(
        {
            "model": options.model,
            "format": kind,
            "file_bytes": size,
            **ports,
            "classes": graph.classes or None,
            "quantized": graph.quantized,
            "layers": [
                row._asdict() | {"name": row.name or None, "shape": shapes.public(row.shape)}
                for row in rows[len(graph.inputs) :]
            ],
            "parameters": graph.parameter_count or sum(row.parameters for row in rows),
            "multiply_adds": multiply_adds(graph),
            "arena_bytes": net.arena_bytes,
            "isa": model.target.name,
            "int8_isa": model.target.integer.name if graph.quantized else None,
        }
    )
