"""A network as one C header, with no dependencies and no heap."""

import os
import re
from collections.abc import Mapping

from kestrel.atomic import write_atomically
from kestrel.export.header import Header
from kestrel.network import Losses, Network


def export_c(
    net: Network,
    path: str | os.PathLike[str],
    name: str = "model",
    *,
    state: Mapping[str, str] | None = None,
    trainable: bool = False,
    loss: Losses = None,
) -> None:
    """Write a C99 header whose `<name>_predict` runs the network on one row. docs/c-export.md describes it.

    `state` is as for `Network.stream`: the header then carries those values from call to call. With `trainable` it
    also has `<name>_train_step`, which trains the layers that are not frozen on `loss`, chosen as `fit` does.

    >>> import kestrel as ks
    >>> export_c(ks.Network([4, 8, 2], seed=0), "policy.h", name="policy")
    >>> "#define POLICY_ARENA_BYTES 32" in open("policy.h").read()
    True
    """
    if not isinstance(net, Network):
        raise TypeError(f"export_c takes a Network, got {type(net).__name__}; import other models with ks.load first")
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise ValueError(
            f"name starts every C identifier, so it must be ASCII letters and digits, a letter first, with single "
            f"underscores between them; got {name!r}"
        )
    if loss is not None and not trainable:
        raise ValueError("a loss is used only by the training step; pass trainable=True as well")
    if state is not None:
        net.stream(state)  # checks it
    net = net if net.device == "cpu" else net.to("cpu")  # whose answers the header's self-test holds
    model, trained = net._model, []
    if trainable:
        fixed = model.frozen | model.graph.statistics
        trained = [parameter for parameter in model.graph.parameters if parameter not in fixed]
        if state:
            raise ValueError("a header can carry state or be trainable, but not both")
        if not trained or model.graph.quantized:
            raise ValueError("this network has no weights to train: it is quantized, or all its layers are frozen")
    header = Header(net, state or {}, trained, model.objective(loss, None) if trainable else None)
    write_atomically(header.text(name).encode("ascii"), path)
