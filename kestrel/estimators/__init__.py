"""Stand-ins for scikit-learn's MLPClassifier and MLPRegressor."""

try:
    from kestrel.estimators.perceptron import MLPClassifier, MLPRegressor
except ImportError as error:
    raise ImportError(
        "MLPClassifier and MLPRegressor need scikit-learn 1.7 or later, Kestrel's 'sklearn' extra: "
        "pip install scikit-learn"
    ) from error

__all__ = ["MLPClassifier", "MLPRegressor"]
