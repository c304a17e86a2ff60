"""The package as a whole: what importing it does, how its modules depend on each other, and their examples."""

import doctest
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kestrel as ks

PACKAGE = Path(__file__).resolve().parents[1] / "kestrel"
SOURCES = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd", ".pxi"))

# Lowest first. A module imports only from its own layer and those before it.
PYTHON_API = "any module that is not named"
LAYERS = [
    {"errors", "extras", "atomic"},
    {"kernels"},
    {"core"},
    {"graph"},
    {"cuda"},
    {PYTHON_API},
    {"interop", "loading", "datasets", "quantization", "export"},
    {"estimators"},
    {"cli"},
    {"__init__", "__main__"},
]
IMPORT = re.compile(r"^\s*(?:from kestrel c?import ([\w, ]+|\([^)]*\))|(?:from|c?import) kestrel\.(\w+))", re.MULTILINE)

ESTIMATORS = ("MLPClassifier", "MLPRegressor")

# Packages beyond the test extra that a module's examples need.
EXAMPLES_NEED = {
    "kestrel.estimators": ["sklearn"],
    "kestrel.interop": ["onnx", "onnxscript", "skl2onnx", "torch"],
}


def module_name(source):
    return ".".join(source.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def layer_of(name):
    return next((i for i, layer in enumerate(LAYERS) if name in layer), LAYERS.index({PYTHON_API}))


def run_python(code, folder, *flags):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(
        [sys.executable, *flags, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "kestrel", ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pycache__"))
    error = run_python("import kestrel", tmp_path, "-S").stderr  # -S hides any installed copy
    assert error.splitlines()[-1].startswith("ImportError: Kestrel's compiled modules are not built")
    assert "pip install -e ." in error
    assert "ModuleNotFoundError" not in error


def test_importing_loads_no_third_party_package_but_numpy():
    code = "import sys, numpy; before = set(sys.modules); import kestrel; print(*set(sys.modules) - before)"
    result = run_python(code, Path(ks.__file__).parents[1])
    assert result.returncode == 0, result.stderr
    loaded = {name.partition(".")[0] for name in result.stdout.split()} - sys.stdlib_module_names - {"numpy"}
    # Cython keeps the types that its modules share in modules of its own making.
    assert {name for name in loaded if not name.startswith(("_cython_", "cython_runtime"))} == {"kestrel"}


def test_loading_and_predicting_import_nothing_for_training(tmp_path):
    ks.Network([2, 1], seed=0).save(path := tmp_path / "model.safetensors")
    code = f"import sys, kestrel; kestrel.load({str(path)!r}).predict([1, 2]); print(*sys.modules)"
    loaded = run_python(code, Path(ks.__file__).parents[1]).stdout.split()
    assert "kestrel.model" in loaded
    unneeded = ("gradient_check", "graph.autodiff", "layers", "losses", "objective", "optimizers", "training")
    assert [name for name in unneeded if f"kestrel.{name}" in loaded] == []


def test_every_public_name_is_found_and_no_other():
    assert [name for name in ks.__all__ if not hasattr(ks, name)] == []
    assert {name for names in ks._LAZY.values() for name in names.split()} - {*ks.__all__} == {*ESTIMATORS}
    assert not hasattr(ks, "Linear")


def test_imports_point_one_way():
    imports = {
        (source.relative_to(PACKAGE), name)
        for source in SOURCES
        for names, module in IMPORT.findall(source.read_text(encoding="utf-8"))
        for name in re.findall(r"\w+", module or names)
        if name != "__version__"
    }
    assert (Path("graph/compiler.py"), "core") in imports
    upward = [(str(path), name) for path, name in imports if layer_of(name) > layer_of(Path(path.parts[0]).stem)]
    assert upward == []


def test_every_compiled_module_has_a_stub():
    assert [path.name for path in SOURCES if path.suffix == ".pyx" and not path.with_suffix(".pyi").exists()] == []


def prompts_in(source):
    return len(re.findall(r"^\s*>>> ", source.read_text(encoding="utf-8"), re.MULTILINE))


# The modules in cuda/ import PyTorch and Triton, and their examples would need a GPU.
WITH_EXAMPLES = [path for path in SOURCES if prompts_in(path) and not path.is_relative_to(PACKAGE / "cuda")]


@pytest.mark.parametrize("source", WITH_EXAMPLES, ids=module_name)
def test_docstring_examples_give_what_they_show(source, request, tmp_path, monkeypatch):
    name = module_name(source)
    for needed in EXAMPLES_NEED.get(".".join(name.split(".")[:2]), []):
        pytest.importorskip(needed)
    if name == "kestrel.datasets":  # its examples read files that the user already has
        folder = shutil.copytree(request.getfixturevalue("shared") / "data" / "mnist", tmp_path / "data" / "mnist")
        shutil.copy(folder / "t10k-images-idx3-ubyte.gz", tmp_path)
    monkeypatch.chdir(tmp_path)

    # Cython lists its functions' docstrings a second time in __test__.
    found = [
        test for test in doctest.DocTestFinder().find(importlib.import_module(name)) if "__test__" not in test.name
    ]
    assert sum(len(test.examples) for test in found) == prompts_in(source)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert [test.name for test in found if runner.run(test).failed] == []
