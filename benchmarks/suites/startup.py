"""A new process's time to its first prediction."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ..contenders.kestrel import network
from ..options import Options
from ..results import KESTREL, Row, Table
from ..timing import Call, race
from ..workloads import NETWORKS

BASELINE = "`import numpy`"
ROUNDS = 41  # the target is a difference of two times, each of which wanders by more than a tenth


def _python(source: str) -> Call:
    return Call("run(command, check=True)", {"run": subprocess.run, "command": [sys.executable, "-c", source]})


def first_prediction(options: Options) -> Table:
    rows = []
    with TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        for name in filter(options.wants, ("policy", "digits")):
            network(NETWORKS[name]).save(path)
            x = f"numpy.ones({NETWORKS[name].sizes[0]}, 'float32')"
            source = f"import numpy, kestrel; kestrel.load({path!r}).predict({x})"
            calls = {KESTREL: _python(source), BASELINE: _python("import numpy")}
            rows.append(Row(name, race(calls, options.quick, fewest=ROUNDS)))
    note = "A whole process that imports Kestrel, loads the model and predicts once, beside one that imports NumPy."
    return Table("Start-up", rows, note, ratios=False)
