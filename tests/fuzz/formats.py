"""For each kind of file: valid ones as trees, and how a tree is written."""

import contextlib
import gzip
import struct

import numpy as np

import kestrel as ks
from kestrel.graph import shapes
from kestrel.graph.node import Node, apply

from ..graph import model_files
from ..graph.recipes import ChainRecipe, LayeredRecipe

RECIPES = 100  # of each kind


def _network(number):
    """Chains, and graphs with branches."""
    recipe = (ChainRecipe, LayeredRecipe)[number % 2](number)
    return recipe, recipe.network()


class Idx:
    count = 6 * 4

    def valid(self, number, path):
        code, itemsize = [(0x08, 1), (0x09, 1), (0x0B, 2), (0x0C, 4), (0x0D, 4), (0x0E, 8)][number % 6]
        shape = [3, 1, 4][: number // 6]
        data = np.arange(itemsize * shapes.size(shape), dtype=np.uint8)
        return {"code": code, "rank": len(shape), "shape": shape, "data": data, "zipped": number % 5 % 2}

    def write(self, tree, path):
        header = struct.pack(f">HBB{len(tree['shape'])}I", 0, tree["code"], tree["rank"], *tree["shape"])
        data = header + tree["data"].tobytes()
        path.write_bytes(gzip.compress(data, mtime=0) if tree["zipped"] else data)


def _trained(optimizer, loss):
    net = ks.Network([3, 4, 2], "elu", "softmax", seed=0, dropout=0.25)
    net.freeze(0)
    net.fit(np.eye(3), [0, 1, 0], loss=loss, optimizer=optimizer, epochs=1, progress=False)
    return net


def _attribute(value):
    if isinstance(value, list):
        return tuple(map(_attribute, value))
    return shapes.Batch(value["batch"]) if isinstance(value, dict) else value


class Kestrel:
    """Float networks, quantized ones and checkpoints, in equal shares. Their checksums are always right."""

    count = 3 * RECIPES

    def valid(self, number, path):
        number, kind = divmod(number, 3)
        if kind == 2:
            schedule = [None, ks.StepDecay(3), ks.CosineDecay(6)][number % 3]
            optimizer = ks.AdamW(0.01, schedule=schedule) if number % 2 else ks.SGD(0.1, 0.9, schedule=schedule)
            net = _trained(optimizer, [None, ks.Huber(0.2)][number % 5 % 2])
        else:
            recipe, net = _network(number)
            net = (recipe.quantized() or net) if kind else net if number % 5 else model_files.every_op()
        net.save(path)
        graph, training, tensors = model_files.opened(path)
        if "a" in graph["outputs"]:
            graph.update(classes=["cat", "dog"], labelled=["a"])
        for role in ("inputs", "outputs", "parameters"):  # as lists, so that names change too
            graph[role] = [[name, index] for name, index in graph[role].items()]
        return {"graph": graph, "training": training, "tensors": dict(sorted(tensors.items())), "consistent": 1}

    def write(self, tree, path):
        graph = tree["graph"] | {role: dict(tree["graph"][role]) for role in ("inputs", "outputs", "parameters")}
        if tree["consistent"]:
            with contextlib.suppress(Exception):
                self._restate_shapes(graph["nodes"], tree["tensors"])
        model_files.write(path, graph, tree["training"], tree["tensors"])

    def _restate_shapes(self, entries, tensors):
        """The reader checks each stated shape, so a changed attribute would otherwise seldom reach the planner."""
        nodes = []
        for i, entry in enumerate(entries):
            if entry["op"] == "constant":
                node = Node.constant(tensors[f"constant/{i}"], tensors[f"constant/{i}"].dtype.name)
            elif entry["inputs"]:
                attributes = {name: _attribute(value) for name, value in entry["attributes"].items()}
                node = apply(entry["op"], *(nodes[source] for source in entry["inputs"]), **attributes)
            else:
                node = Node(entry["op"], (), {}, _attribute(entry["shape"]))
            nodes.append(node)
            entry["shape"] = [{"batch": dim.times} if isinstance(dim, shapes.Batch) else dim for dim in node.shape]
            entry["dtype"] = node.dtype


QUANTIZED_ONNX = """<ir_version: 10, opset_import: ["": 21]> g (float[n, 2, 4] x) => (y)
<int64[1] last = {2}, float s = {0.05}, int8 z = {-3}, int8[3, 2, 2] w = {1, -9, 127, 4, 0, 0, 5, 60, -128, 3, 2, 1},
 float[3] t = {0.01, 0.002, 0.004}, int32[3] b = {50, -700, 9}, float[3] u = {0.0005, 0.0001, 0.0002},
 uint8[3, 2] v = {1, 200, 7, 128, 255, 90}, uint8 half = {128}, float r = {0.004}, float p = {0.00390625}> {
    xq = QuantizeLinear(x, s, z) xd = DequantizeLinear(xq, s, z)
    wd = DequantizeLinear<axis=0>(w, t) bd = DequantizeLinear<axis=0>(b, u) vd = DequantizeLinear(v, r, half)
    c = Conv<pads=[1, 0], strides=[1]>(xd, wd, bd) h = Relu(c) hq = QuantizeLinear(h, s) hd = DequantizeLinear(hq, s)
    m = %s mq = QuantizeLinear(m, s, z) md = DequantizeLinear(mq, s, z)
    g = ReduceMean<keepdims=0>(md, last) gq = QuantizeLinear(g, s, z) gd = DequantizeLinear(gq, s, z)
    d = MatMul(gd, vd) dq = QuantizeLinear(d, s, z) dd = DequantizeLinear(dq, s, z)
    e = Softmax(dd) eq = QuantizeLinear(e, p) y = DequantizeLinear(eq, p)
}"""
CLASSIFIER = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]> g (float[n, 2] x) => (label, y)
<float[2, 2] w = {1, 2, 3, -4}, string[2] names = {"cat", "dog"}, int64[1] flat = {-1}> {
    s = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 2.0]>(x) z = MatMul(s, w) p = Softmax(z)
    y = ai.onnx.ml.ZipMap<classlabels_strings=["cat", "dog"]>(p)
    i = ArgMax<axis=1>(p) l = ai.onnx.ml.ArrayFeatureExtractor(names, i) label = Reshape(l, flat)
}"""
BRANCH = """<ir_version: 8, opset_import: ["": 17]> g (float[n, 4] x) => (y) <int64 one = {1}, int64 four = {4}> {
    s = Shape(x) w = Gather(s, one) c = Equal(w, four) parts = SplitToSequence<axis=1>(x) p = SequenceAt(parts, one)
    y = If(c) <then_branch = a () => (t) { u = Sigmoid(p) t = Log(u) }, else_branch = b () => (e) { e = Sin(x) }>
}"""
QUANTIZED_OPS = ["Add(hd, hd)", "Tanh(hd)", "MaxPool<kernel_shape=[2]>(hd)", "Concat<axis=2>(hd, hd)"]
QUANTIZED_OPS += ["AveragePool<kernel_shape=[3], pads=[1, 1]>(hd)"]
ONNX_TEXTS = [*(QUANTIZED_ONNX % op for op in QUANTIZED_OPS), CLASSIFIER, BRANCH]


class Onnx:
    """In five shares: Kestrel's exports, the texts above, and three of the onnx package's cases."""

    count = 5 * 1000

    def __init__(self):
        import onnx

        from ..interop import node_cases

        self.onnx, self.bound = onnx, node_cases.bound
        self.cases = [case for case in node_cases.CASES if node_cases.is_float32(case)]

    def valid(self, number, path):
        number, kind = divmod(number, 5)
        if kind == 0:
            ks.export_onnx(_network(number % RECIPES)[1], path)
            return self._tree(self.onnx.load_from_string(path.read_bytes()))
        if kind == 1:
            return self._tree(self.onnx.parser.parse_model(ONNX_TEXTS[number % len(ONNX_TEXTS)]))
        model, _ = self.bound(self.cases[(3 * number + kind) % len(self.cases)], weights=number % 2)
        for value in model.graph.input if number % 3 == 0 else ():
            for dim in value.type.tensor_type.shape.dim[:1]:
                dim.dim_param = "n"
        return self._tree(model)

    def _tree(self, value):
        """With tensors as arrays, and without the fields that the importer does not read."""
        if isinstance(value, self.onnx.TensorProto):
            return {"name": value.name, "array": self.onnx.numpy_helper.to_array(value)}
        if hasattr(value, "ListFields"):
            unread = ("producer_name", "producer_version", "doc_string", "value_info")
            return {field.name: self._tree(part) for field, part in value.ListFields() if field.name not in unread}
        return value if isinstance(value, str | bytes | int | float) else list(map(self._tree, value))

    def _fields(self, tree):
        if isinstance(tree, dict) and "array" in tree:
            return self.onnx.numpy_helper.from_array(tree["array"], tree["name"])
        if isinstance(tree, dict):
            return {name: self._fields(part) for name, part in tree.items()}
        return list(map(self._fields, tree)) if isinstance(tree, list) else tree

    def write(self, tree, path):
        path.write_bytes(self.onnx.ModelProto(**self._fields(tree)).SerializeToString())


class Tflite:
    """A model for each operator, in each type that it has."""

    def __init__(self):
        from ..interop import tflite_files as files

        self.files = files
        self.builds = [(build, kind) for build in files.INTEGER.values() for kind in ("float32", "int8", "uint8")]
        self.builds += [(build, "float32") for build in files.FLOAT.values()]
        self.count = len(self.builds)

    def valid(self, number, path):
        writer = self.files.written(*self.builds[number])
        for tensor in writer.graph.tensors:  # so that a constant changes by the element, and not by the byte
            buffer = writer.model.buffers[tensor.buffer]
            types = {self.files.schema.TensorType.FLOAT32: np.float32, self.files.schema.TensorType.INT32: np.int32}
            buffer.data = buffer.data.view(types.get(tensor.type, np.uint8)) if tensor.buffer else None
            if tensor.quantization:
                tensor.quantization.scale = list(map(float, tensor.quantization.scale))
        return writer.model

    def write(self, tree, path):
        for code in tree.operatorCodes:
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        for buffer in tree.buffers:
            buffer.data = None if buffer.data is None else np.frombuffer(buffer.data.tobytes(), np.uint8)
        path.write_bytes(self.files.packed(tree))
