"""Reads TFLite files, with the schema that LiteRT publishes."""

from kestrel.interop.extras import require

require("tflite", "ai_edge_litert")
