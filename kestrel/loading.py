"""Opens a model file."""

import os

from kestrel import checkpoint
from kestrel.errors import FormatError
from kestrel.graph import file
from kestrel.network import Network


def load(path: str | os.PathLike[str]) -> Network:
    """The network that `Network.save` wrote, ready to predict or to train on. No code in the file is run.

    A file that is damaged, inconsistent or too new raises FormatError.

    >>> Network([2, 3, 1], seed=0).save("model.safetensors")
    >>> load("model.safetensors").predict([1, 2]).shape
    (1,)
    """
    try:
        return Network._of(checkpoint.restore(file.read(path)))
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from error.__cause__
