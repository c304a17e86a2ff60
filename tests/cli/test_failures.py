"""Each failure is one line with the file and the cause, and changes no file: `kestrel.fails` checks that much."""

import gzip
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks
from kestrel.cli.failure import LONGEST_LINE, one_line

MISTAKES = {
    "info missing.onnx": "missing.onnx: No such file",
    "info folder": "folder: it is a folder",
    "info empty": "empty: it is empty",
    "info x.npy": "x.npy: it is not a Kestrel model",
    "info short.safetensors": "short.safetensors: it is damaged or truncated",
    "info m.safetensors --dim time=3": "m.safetensors: --dim is for ONNX files",
    "predict m.safetensors missing.npy": "missing.npy: No such file",
    "predict m.safetensors folder": "folder: it is a folder",
    "predict m.safetensors empty": "empty: it is empty",
    "predict m.safetensors text.csv": "text.csv: it is not a .npy, .npz or IDX file",
    "predict m.safetensors text.gz": "text.gz: wrong magic number",
    "predict m.safetensors pickle.npy": "pickle.npy: it is a pickle",
    "predict m.safetensors objects.npy": "objects.npy: it holds pickled objects",
    "predict m.safetensors odd.npz --key objects": "odd.npz['objects']: it holds pickled objects",
    "predict m.safetensors odd.npz --key words": "odd.npz['words']: it holds <U1",
    "predict m.safetensors odd.npz --key complex": "odd.npz['complex']: it holds complex128",
    "predict m.safetensors odd.npz --key number": "odd.npz['number']: it has shape (), but",
    "predict m.safetensors none.npy": "none.npy: it has shape (0, 6), and so no rows",
    "predict m.safetensors odd.npz": "odd.npz: it has the keys ['objects', 'words', 'complex', 'number'], and none of",
    "predict m.safetensors odd.npz --key x": "odd.npz: it has the keys",
    "predict m.safetensors x.npy --key x": "x.npy: --key is for a .npz",
    "predict m.safetensors twice.npy": "twice.npy: it has more after its array",
    "predict m.safetensors b.npy --reshape": "b.npy: it has shape (2, 9, 4), but input 'input' takes (n, 6), or (6,)",
    "predict m.safetensors x.npy x.npy": "x.npy: input 'input' has its data already",
    "predict m.safetensors x=x.npy": "x=x.npy: it is neither a file nor INPUT=FILE for one of the inputs ['input']",
    "predict m.safetensors x.npy --divide x=2": "m.safetensors: --divide names 'x'",
    "predict m.safetensors x.npy --select y": "m.safetensors: --select names ['y'], but the outputs are ['output']",
    "predict m.safetensors x.npy -o x.npy": "x.npy: writing it would replace the input x.npy",
    "predict m.safetensors x.npy -o folder/../x.npy": "folder/../x.npy: writing it would replace the input x.npy",
    "predict m.safetensors x.npy -o missing/y.npy": "missing/y.npy: Its folder does not exist",
    "predict m.safetensors x.npy -o folder": "folder: it is a folder or a device",
    "predict pair.safetensors x.npy": "x.npy: say which input it is for",
    "predict pair.safetensors a=x.npy": "pair.safetensors: there is no data for the inputs ['b']",
    "predict pair.safetensors a=row.npy b=b.npy": "b.npy: it has 9 rows for input 'b', but earlier inputs have 1",
    "predict pair.safetensors a=x.npy b=b.npy --divide 2": "pair.safetensors: say which input --divide is for",
    "quantize m.safetensors nan.npy -o q.h": "nan.npy: row 7 holds nan",
    "quantize m.safetensors x.npy -o q.h --keep-float dense9": "m.safetensors: --keep-float names ['dense9']",
    "quantize m.safetensors x.npy -o m.safetensors": "m.safetensors: writing it would replace the input",
    "convert m.safetensors -o ./m.safetensors": "./m.safetensors: writing it would replace the input",
    "convert m.safetensors -o new/ --to c": "new/: it is a folder",
    "convert m.safetensors -o m.h --name 2d": "m.h: --name starts every C identifier",
    "convert m.safetensors -o m.h --trainable --loss best": "m.h: --loss must be one of",
    "convert m.safetensors -o m.h --loss mse": "m.h: a loss is used only by the training step; pass --trainable",
}
MISUSES = {
    "": "the following arguments are required: COMMAND; see `kestrel --help`",
    "predict m.safetensors": "the following arguments are required: [INPUT=]FILE; see `kestrel predict --help`",
    "predict m.safetensors x.npy --divide 0": "argument --divide: expected a finite number other than 0",
    "predict m.safetensors x.npy --divide 2 --divide 3": "argument --divide: it is given twice",
    "predict m.safetensors x.npy --state h": "argument --state: expected OUTPUT=INPUT",
    "predict m.safetensors x.npy -o y.txt": "y.txt: end its name in .npy, .npz, .csv",
    "predict pair.safetensors a=x.npy b=b.npy -o y.npy": "y.npy: it holds one array",
    "bench m.safetensors --batch 1,0": "argument --batch: expected a whole number from 1 up",
    "bench m.safetensors --seconds nan": "argument --seconds: expected a number above 0",
    "bench m.safetensors --reshape": "--key, --reshape, --subtract and --divide are for a file of rows",
    "quantize m.safetensors x.npy -o q.onnx": "q.onnx: an int8 model cannot be written as ONNX",
    "convert m.safetensors -o m.tflite": "m.tflite: end its name in .safetensors, .onnx, .h",
    "convert m.safetensors -o m.onnx --trainable": "m.onnx: --trainable is for a C header",
}


def test_mistakes_name_the_file_and_the_cause(kestrel, net, pair, rows):
    os.mkdir("folder")
    for name, data in {
        "empty": b"",
        "short.safetensors": Path("m.safetensors").read_bytes()[:-9],
        "text.csv": b"1,2,3,4,5,6\n",
        "text.gz": gzip.compress(b"1,2,3,4,5,6\n"),
        "pickle.npy": pickle.dumps(rows),
        "twice.npy": Path("x.npy").read_bytes() * 2,
    }.items():
        Path(name).write_bytes(data)
    np.save("objects.npy", rows.astype(object))
    np.save("none.npy", rows[:0])
    np.save("row.npy", rows[0])
    np.save("nan.npy", np.where(np.arange(9)[:, None] == 7, np.nan, rows))
    np.savez("odd.npz", objects=rows.astype(object), words=["a"], complex=rows * 1j, number=1)
    for status, cases in (1, MISTAKES), (2, MISUSES):
        assert {line: kestrel.fails(line, status=status)[: len(start)] for line, start in cases.items()} == cases


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_cut_anywhere_is_refused(kestrel, net, rows, save):
    with open("whole", "wb") as file:
        save(file, rows)
    data = Path("whole").read_bytes()
    for length in (7, 9, 60, len(data) // 2, len(data) - 1):
        Path("cut").write_bytes(data[:length])
        line = kestrel.fails("predict m.safetensors cut -o y.npy")
        assert line.startswith("cut: ") and "truncated" in line


def test_a_damaged_npz_is_refused(kestrel, net, rows):
    np.savez("x.npz", rows)
    Path("x.npz").write_bytes(Path("x.npz").read_bytes().replace(rows[4].tobytes(), bytes(48)))
    assert "damaged" in kestrel.fails("predict m.safetensors x.npz")


@pytest.mark.parametrize(("extra", "module"), [("onnx", "onnx"), ("tflite", "ai_edge_litert")])
def test_a_missing_extra_is_named(kestrel, monkeypatch, extra, module):
    Path("model").write_bytes(b"\x08\0\0\0TFL3" if extra == "tflite" else b"\x08\x08\x12\x04name")
    for name in [name for name in sys.modules if name.startswith(f"kestrel.interop.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    line = kestrel.fails("info model")
    assert line.startswith("model: ") and f"'{extra}' extra" in line and "pip install" in line


@pytest.mark.parametrize("line", ["predict m.safetensors x.npy -o y.npy", "convert m.safetensors -o y.h"])
def test_ctrl_c_while_writing_keeps_the_old_file(kestrel, net, monkeypatch, line):
    def interrupt(_):
        raise KeyboardInterrupt

    Path(line.split()[-1]).write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    assert kestrel.fails(line, status=130) == "interrupted"


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.csv"])
def test_a_disk_that_fills_leaves_no_short_file(kestrel, net, name):
    import resource

    kestrel(f"predict m.safetensors x.npy -o {name}")  # so that no import writes its cache under the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        line = kestrel.fails(f"predict m.safetensors x.npy -o {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line.startswith(f"{name}: File too large")


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_a_link_to_an_input_and_a_named_pipe_are_refused(kestrel, net):
    os.symlink("x.npy", "link.npy")
    os.mkfifo("pipe")
    assert "would replace the input" in kestrel.fails("predict m.safetensors x.npy -o link.npy")
    assert kestrel.fails("predict m.safetensors pipe") == "pipe: it is a pipe or a device, not a file"


def test_a_read_only_file_is_not_replaced(kestrel, net, monkeypatch):
    Path("y.safetensors").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # a mode would not stop root
    assert kestrel.fails("convert m.safetensors -o y.safetensors") == "y.safetensors: The file is read-only"
    with pytest.raises(PermissionError):
        ks.Network([1, 1]).save("y.safetensors")


def test_a_list_of_problems_becomes_one_line_of_bounded_length():
    assert one_line("it cannot be imported:\n  A: no\n  B: no\nAdvice") == "it cannot be imported: A: no; B: no; Advice"
    line = one_line("model.onnx:" + "\n  problem" * 5000 + "\nAdvice")
    assert line.startswith("model.onnx") and line.endswith("Advice") and len(line) < LONGEST_LINE + 10
