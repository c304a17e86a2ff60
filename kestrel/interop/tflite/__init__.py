"""Reads TFLite files, with the schema that LiteRT publishes."""

from kestrel.extras import require

require("tflite", "ai_edge_litert")
