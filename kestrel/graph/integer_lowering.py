"""Steps for the ops of quantized networks, with their weights packed for the target's kernels."""

import numpy as np

from kestrel.graph import shapes
from kestrel.graph.integer import LAYERS
from kestrel.graph.lowering import Lowering
from kestrel.graph.node import Array, Node
from kestrel.graph.placement import align
from kestrel.graph.storage import IntegerGeometry, View
from kestrel.kernels.table import SETTINGS_HEADER

GROUP = 4  # adjacent bytes of x that one step of a product takes
ROW_OPS = ("quantize", "dequantize", "lookup", "to_signed", "to_unsigned", "integer_add", "integer_softmax")


def _grouped(offsets: Array, weights: Array) -> tuple[Array, Array]:
    """Where each group of a product starts, and its weights (groups, GROUP, columns), zero for bytes not in the sum."""
    order = np.argsort(offsets, kind="stable")
    starts: list[int] = []
    groups, places, last = [], [], None
    for offset in offsets[order].tolist():
        if not starts or offset >= starts[-1] + GROUP or offset == last:
            starts.append(offset)
        groups.append(len(starts) - 1)
        places.append(offset - starts[-1])
        last = offset
    grouped = np.zeros((len(starts), GROUP, weights.shape[1]), np.int8)
    grouped[groups, places] = weights[order]
    return np.array(starts, np.int32), grouped


def _padded(array: Array, lanes: int) -> Array:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % lanes)])


def _panels(count: int, geometry: IntegerGeometry, depthwise: bool) -> list[Array]:
    """The columns in each panel, padding included. Those of four vectors are in the order of ipack."""
    four = 4 * geometry.lanes
    width = four if depthwise else geometry.panel
    columns = np.arange(align(count, four if depthwise else geometry.lanes))
    return [
        panel.reshape(-1, 4, min(4, geometry.lanes)).swapaxes(0, 1).ravel() if len(panel) == four else panel
        for panel in np.split(columns, range(width, len(columns), width))
    ]


class IntegerLowering(Lowering):
    def _lower(self, node: Node) -> View:
        if node.op in LAYERS:
            return self._layer(node)
        if node.op not in ROW_OPS:
            return super()._lower(node)
        sources = node.inputs if node.op == "integer_add" else node.inputs[:1]
        views = [self._strided(source).broadcast_to(node.shape) for source in sources]
        views = [view if (view.long_strides() or [1])[-1] == 1 else self._copy(view) for view in views]
        out = self._new(node.shape, node.dtype)
        if node.op in ("to_signed", "to_unsigned"):
            return self._emit("flip", out, *views)
        return self._emit(node.op, out, *views, settings=self._constant(self._settings(node)))

    def _settings(self, node: Node) -> Array:
        given = node.attributes
        if node.op == "quantize":
            return np.array([1 / given["scale"], given["zero_point"] + 0.5], np.float32)
        if node.op == "dequantize":
            return np.array([given["scale"], given["zero_point"]], np.float32)
        if node.op == "integer_add":
            return np.array(
                [given["low"], given["high"], *given["multipliers"], given["offset"], given["shift"]], np.int32
            )
        if node.op == "integer_softmax":
            return np.array([given["one"], *node.inputs[1].array], np.int32)
        return node.inputs[1].array

    def _layer(self, node: Node) -> View:
        source, *tables = node.inputs
        weights, bias, multiplier, shift = (table.array for table in tables)
        geometry, given = self.target.integer, node.attributes
        depthwise = node.op == "integer_depthwise"
        x = self._along_columns(source)
        if node.op == "integer_matmul":
            rows, columns = slice(-1), slice(-1, None)
        else:
            x = self._windows(x, weights.shape[: len(given["stride"])], given["stride"], given["dilation"])
            rows, columns = slice(len(x.shape) // 2), slice(len(x.shape) // 2, -1 if depthwise else None)
        offsets = self._offsets(x.shape[columns], x.strides[columns]).ravel()
        weights = weights.reshape(len(offsets), -1)
        bias = (bias + geometry.offset * weights.sum(0, np.int64)).astype(np.int32)
        if depthwise:  # a group is any four taps
            grouped = _padded(weights.T, GROUP).T.reshape(-1, GROUP, len(bias))
            offsets = np.pad(offsets, (0, -len(offsets) % GROUP), "edge")
        else:
            offsets, grouped = _grouped(offsets, weights)
        panels = _panels(len(bias), geometry, depthwise)
        order = np.concatenate(panels)
        grouped = _padded(grouped, len(order))
        packed = np.concatenate([grouped[..., panel].swapaxes(1, 2).ravel() for panel in panels])
        rounding = (2 * given["zero_point"] + 1 << shift.astype(np.int32)) >> 1
        channels = _padded(np.array([bias, multiplier, rounding, shift], np.int32), len(order))[:, order]
        header, bounds = np.zeros(SETTINGS_HEADER, np.int32), np.array([given["low"], given["high"]], np.uint8)
        adjacent = np.array_equal(offsets, GROUP * np.arange(len(offsets)))
        header[:5] = *bounds, *bounds.repeat(4).view(np.int32), adjacent
        settings = np.concatenate([header, channels.reshape(4, -1, geometry.lanes).swapaxes(0, 1).ravel()])

        matrix = (shapes.merged(x.shape[rows]), len(grouped))
        a = View(
            x.buffer,
            x.offset,
            matrix,
            (0, 0),
            "indirect",
            (self._table(x.shape[rows], x.strides[rows]), self._constant(offsets)),
        )
        b = View(self._constant(packed), 0, (len(grouped), len(bias)), (0, 0), "panels")
        out = self._new(node.shape, node.dtype)
        op = "integer_depthwise" if depthwise else "integer_product"
        self._emit(op, self._as_matrix(out), a, b, settings=self._constant(settings))
        return out
