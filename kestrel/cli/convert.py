"""`kestrel convert`: a model in another format."""

from argparse import Namespace
from collections.abc import Iterable

from kestrel.cli.files import check_destination, load_model, output_format, save_model
from kestrel.cli.printing import as_json, wrote


def run(options: Namespace) -> Iterable[str]:
    kind = output_format(options, ["name", "state", "trainable", "loss"])
    net = load_model(options)
    check_destination(options.output, [options.model])
    facts = save_model(net, kind, options, not options.no_checkpoint, trainable=options.trainable, loss=options.loss)
    return as_json(facts) if options.json else wrote(facts)
