"""ONNX files. `reader` opens one, `importer` lowers it with the rules in `table`, and `exporter` writes one."""

from kestrel.extras import require

require("onnx", "onnx")
