"""The docs' code runs, and their links lead somewhere."""

import ast
import functools
import inspect
import re
import shlex
from pathlib import Path

import pytest

import kestrel as ks
from kestrel.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"torch": "torch", "onnx": "onnx", "sklearn": "sklearn", "cuda": "triton"}  # a word in the code, and a module


def code_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in code_of(page):
        for word, module in NEEDS.items():
            if word in block:
                pytest.importorskip(module)
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_command_lines_page_runs_and_names_every_option(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "command-line.md"
    exec("\n".join(code_of(page)), {})
    commands = [shlex.split(line, comments=True) for block in code_of(page, "sh") for line in block.splitlines()]
    for program, *arguments in commands:
        assert (program, main(arguments)) == ("kestrel", 0), capsys.readouterr().err
    capsys.readouterr()
    for name in ("info", "predict", "bench", "quantize", "convert"):
        assert name in [command[1] for command in commands]
        main([name, "--help"])
    option = re.compile(r"--[a-z-]+")
    assert set(option.findall(capsys.readouterr().out)) <= set(option.findall(page.read_text(encoding="utf-8")))


def api_entries():
    """Each `name(parameters)` or `name` in the first column of the API page, and those parameters or None."""
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    entries = [entry.partition("(") for cell in cells for entry in re.findall("`(.*?)`", cell)]
    return {name: bracket + rest or None for name, bracket, rest in entries}


def test_the_api_page_lists_every_public_name():
    public = {*ks.__all__, "MLPClassifier", "MLPRegressor"} - {"datasets"}
    public |= {f"datasets.{name}" for name in ks.datasets.__all__}
    public |= {f"Network.{name}" for name in dir(ks.Network) if not name.startswith("_")}
    assert sorted(public - set(api_entries())) == []


def actual_parameters(name, found):
    if name in ("Arena", "Matrix"):  # a compiled class shows no signature, so its stub's stands in
        stub = ast.parse(Path(inspect.getfile(found)).with_name(f"{name.lower()}.pyi").read_text(encoding="utf-8"))
        (kind,) = (node for node in stub.body if getattr(node, "name", None) == name)
        (new,) = (node for node in kind.body if getattr(node, "name", None) == "__new__")
        return f"({', '.join(parameter.arg for parameter in new.args.args[1:])})"
    listed = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values() if p.name != "self"]
    return str(inspect.Signature(listed)).replace("'", '"')


def test_the_api_pages_signatures_are_the_real_ones():
    pytest.importorskip("sklearn")
    stale = {}
    for name, stated in api_entries().items():
        found = functools.reduce(getattr, name.split("."), ks)
        if stated is None:
            assert not inspect.isroutine(found), f"{name} needs its signature"
        elif not (actual := actual_parameters(name, found)).startswith(stated.removesuffix("...)")):
            stale[name] = actual
    assert stale == {}
