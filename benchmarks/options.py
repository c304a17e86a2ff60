"""What the command line asks of every suite."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    seed: int = 0
    data: Path | None = None  # the MNIST folder; None uses Kestrel's cache
    quick: bool = False
    only: str = ""  # a regular expression over row names
    models: Path = Path("../shared/models")  # the folder of ONNX and TFLite files

    def wants(self, row_name: str) -> bool:
        return re.search(self.only, row_name) is not None
