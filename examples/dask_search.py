"""Run a grid search on a Dask cluster, then score a partitioned array with the best model.

    python examples/dask_search.py              # starts two worker processes on this machine
    python examples/dask_search.py ADDRESS      # uses your scheduler; its workers need Kestrel and scikit-learn

It needs scikit-learn and dask[array,distributed].
"""

import argparse
import contextlib

import dask
import dask.array as da
import joblib
from dask.distributed import Client, LocalCluster
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split

import kestrel as ks

GRID = {"hidden_layer_sizes": [(32,), (64, 32)], "alpha": [1e-4, 1e-1]}


def local_cluster():
    # With no dashboard the scheduler still serves HTTP, by default on a fixed port that another cluster may hold.
    http = {"dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=http
    )


def digits():
    x, y = load_digits(return_X_y=True)
    return train_test_split(x / 16, y, random_state=0)


def grid_search():
    model = ks.MLPClassifier(learning_rate_init=0.01, tol=1e-3, random_state=0)
    return GridSearchCV(model, GRID, cv=3, n_jobs=-1, error_score="raise")


def search(x, y):
    """Each fit of the search is a task on the current client's cluster."""
    with joblib.parallel_config(backend="dask"):
        return grid_search().fit(x, y)


def predict(model, x):
    """The labels of a partitioned array, as one. The model is a single task that the partitions share."""
    return da.blockwise(
        type(model).predict, "i", dask.delayed(model), None, x, "ij", concatenate=True, meta=model.classes_[:0]
    )


def main(address=None):
    x, x_test, y, y_test = digits()
    with contextlib.nullcontext(address) if address else local_cluster() as cluster, Client(cluster):
        found = search(x, y)
        print(f"best parameters: {found.best_params_}, cross-validated accuracy {found.best_score_:.3f}")
        rows, labels = da.from_array(x_test, chunks=(100, -1)), da.from_array(y_test, chunks=100)
        accuracy = (predict(found.best_estimator_, rows) == labels).mean().compute()
        print(f"test accuracy over {rows.npartitions} partitions: {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("address", nargs="?", help="of a running Dask scheduler")
    main(parser.parse_args().address)
