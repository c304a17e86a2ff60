"""Everything else that a user might wait on."""

import gzip
import struct
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kestrel as ks

from ..contenders.kestrel import network
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS, mnist

STATEMENTS = {
    "build tiny": "ks.Network([8, 16, 16, 2])",
    "build digits": "ks.Network([784, 128, 10], output='softmax')",
    "build wide": "ks.Network([1024, 1024, 1024, 10])",
    "evaluate digits, 10,000 rows": "net.evaluate(*test)",
    "gradcheck tiny, 16 rows": "ks.gradcheck(tiny, tiny_x, tiny_y, loss='mse')",
    "Value, 3 operations and backward": "chain(1)",
    "Value, 3,000 operations and backward": "chain(1000)",
    "save digits": "net.save(model_path)",
    "load digits": "ks.load(model_path)",
    "read_idx, 60,000 images": "ks.datasets.read_idx(idx_path)",
    "read_idx, 60,000 images, gzipped": "ks.datasets.read_idx(gzip_path)",
} | {
    f"predict digits, batch {batch}, {kind}": f"net.predict({kind}_{batch})"
    for batch in (1, 1000)
    for kind in ("float32", "float64", "list")
}


def _chain(links: int) -> None:
    y = a = ks.Value(0.5)
    for _ in range(links):
        y = ks.tanh(y * a + 1)
    y.backward()


def operations(options: Options) -> Table:
    statements = {name: statement for name, statement in STATEMENTS.items() if options.wants(name)}
    train, test = mnist(options.data)
    rng = np.random.default_rng(options.seed)
    net = network(NETWORKS["digits"], "softmax")
    names = {"ks": ks, "net": net, "test": test, "chain": _chain, "tiny": network(NETWORKS["tiny"])}
    names |= {"tiny_x": rng.standard_normal((16, 8), np.float32), "tiny_y": rng.standard_normal((16, 2), np.float32)}
    for batch in (1, 1000):
        x = test.x[:batch]
        names |= {f"float32_{batch}": x, f"float64_{batch}": x.astype(np.float64), f"list_{batch}": x.tolist()}

    with TemporaryDirectory() as folder:
        model_path, idx_path, gzip_path = (Path(folder, name) for name in ("model.safetensors", "idx", "idx.gz"))
        net.save(model_path)
        idx = struct.pack(">4I", 0x803, len(train.x), 28, 28) + np.rint(train.x * 255).astype(np.uint8).tobytes()
        idx_path.write_bytes(idx)
        gzip_path.write_bytes(gzip.compress(idx, compresslevel=1))
        names |= {"model_path": model_path, "idx_path": idx_path, "gzip_path": gzip_path}
        rows = [Row(name, race({KESTREL: Call(source, names)}, options.quick)) for name, source in statements.items()]
    return Table("Other operations, one thread", rows, ratios=False)
