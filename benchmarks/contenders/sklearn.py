"""scikit-learn on float32. Its threads are set by the process's environment."""

from functools import partial

import numpy as np
from sklearn import config_context
from sklearn.neural_network import MLPClassifier

from ..timing import Call
from ..workloads import Examples, Setup


def train(setup: Setup, examples: Examples, threads: int) -> Call:
    classifier = MLPClassifier(
        setup.model.sizes[1:-1],
        solver=setup.optimizer.lower(),
        learning_rate_init=setup.rate,
        batch_size=setup.batch,
        alpha=0,
        momentum=0,
        nesterovs_momentum=False,
        random_state=np.random.RandomState(0),  # an integer would repeat one shuffle in every epoch
    )
    # The weights exist only after a first step.
    classifier.partial_fit(*examples.head(setup.batch), classes=np.arange(setup.model.sizes[-1]))
    layers = list(zip(classifier.coefs_, classifier.intercepts_, strict=True))
    for (weight, bias), start in zip(layers, setup.model.layers, strict=True):
        weight[...], bias[...] = start
    names = {"classifier": classifier, "layers": layers}
    return Call("classifier.partial_fit(*x)", names, [examples], "layers", partial(config_context, assume_finite=True))
