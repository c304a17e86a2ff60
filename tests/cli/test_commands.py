"""`info`, `bench`, `quantize` and `convert`, and the command as a process."""

import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kestrel as ks
from kestrel.cli import bench
from kestrel.cli.arguments import COMMANDS, make_parser

PYTHON = {"env": os.environ | {"PYTHONPATH": str(Path(ks.__file__).parents[1])}, "text": True}


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_that_parse(kestrel, command):
    examples = kestrel(f"{command} --help").partition("examples:\n")[2].splitlines()
    assert len(examples) >= 2
    for example in examples:
        assert make_parser().parse_args(shlex.split(example)[1:]).command.startswith(command)


def test_info_describes_the_model(kestrel, net):
    text = kestrel("info m.safetensors")
    assert net.summary() in text and "Input: input (n, 6)\nOutput: output (n, 3)\n" in text
    facts = kestrel.json("info m.safetensors")
    assert [(layer["name"], layer["op"], layer["shape"], layer["parameters"]) for layer in facts["layers"]] == [
        ("dense0", "dense", [None, 8], 56),
        (None, "relu", [None, 8], 0),
        ("dense1", "dense", [None, 3], 27),
    ]
    expected = {"format": "kestrel", "parameters": 83, "multiply_adds": 72, "arena_bytes": net.arena_bytes}
    assert facts.items() >= (expected | {"isa": ks.isa(), "inputs": {"input": {"shape": [None, 6]}}}).items()


def test_info_gives_an_int8_models_scales(kestrel, net, rows):
    small = ks.quantize(net, rows)
    small.save("q.safetensors")
    port = kestrel.json("info q.safetensors")["outputs"]["output"]
    assert (port["scale"], port["zero_point"]) == small.output_scales["output"]


def test_names_from_a_file_cannot_command_the_terminal(kestrel, rows):
    name = "\x1b]0;title\x07\n\u202e"
    x = ks.Input(6, f"in{name}")
    ks.Network.from_graph(x, {f"out{name}": ks.Dense(2, name=name)(x)}, seed=0).save("m.safetensors")
    for line in "info m.safetensors", "predict m.safetensors x.npy", "quantize m.safetensors x.npy -o q.safetensors":
        text = kestrel(line)
        assert r"\x1b]0;title\x07\n\u202e" in text and text.replace("\n", "").isprintable()
    assert kestrel.json("info m.safetensors")["layers"][0]["name"] == name
    assert r"\x1b" in kestrel.fails("predict m.safetensors x.npy --select y")


def test_bench_reports_the_times_of_its_calls(kestrel, net, monkeypatch):
    """On this clock, calls take 1, 1, 1 and 5 microseconds in turn."""
    times, clock = bench._times, iter(())

    def timed(*arguments):
        nonlocal clock
        clock = itertools.chain([0], itertools.accumulate(itertools.cycle([0, 1000, 0, 1000, 0, 1000, 0, 5000])))
        return times(*arguments)

    monkeypatch.setattr(bench, "_times", timed)
    monkeypatch.setattr(bench, "perf_counter_ns", lambda: next(clock))
    (result,) = kestrel.json("bench m.safetensors x.npy --batch 20 --seconds 0.0000799")["results"]
    assert (result["batch"], result["calls"], result["rows_per_second"]) == (20, 40, 1e7)
    assert result["latency_us"] == {"min": 1, "p50": 1, "p90": 5, "p99": 5, "p99.9": 5, "max": 5}


def test_bench_takes_several_inputs_batches_and_a_count_of_threads(kestrel, pair, request):
    before = ks.threads()
    request.addfinalizer(lambda: ks.set_threads(before))
    for data in "", "a=x.npy b=b.npy":
        text = kestrel(f"bench pair.safetensors {data} --batch 1,4 --batch 50 --seconds 0.001 --threads 3")
        assert "threads: 3" in text and [line.split()[0] for line in text.splitlines()[3:]] == ["1", "4", "50"]


def test_quantize_gives_what_the_function_does(kestrel, net, rows):
    expected = ks.quantize(net, rows, keep_float=["dense1"])
    facts = kestrel.json("quantize m.safetensors x.npy --keep-float dense1 -o q.safetensors")
    assert (facts["error"], facts["float_layers"]) == (expected.report.error, ["dense1"])
    assert_array_equal(ks.load("q.safetensors").predict(rows), expected.predict(rows))
    assert "Samples: 5 of 9 rows" in kestrel("quantize m.safetensors x.npy --rows 5 -o q.h --name small")
    assert "small_predict_int8" in Path("q.h").read_text()


def test_quantize_samples_the_states_that_the_frames_lead_to(kestrel, recurrent, rows):
    states = [np.zeros(16)]
    for frame in rows[:-1]:
        states.append(recurrent.run({"frame": frame, "h": states[-1]})["new"])
    samples = {"frame": rows, "h": np.array(states)}
    kestrel("quantize gru.safetensors x.npy --state new=h -o q.safetensors")
    assert_array_equal(ks.load("q.safetensors").run(samples)["y"], ks.quantize(recurrent, samples).run(samples)["y"])


def test_convert_writes_what_the_functions_do(kestrel, net, recurrent, rows):
    for model, source, options, arguments in (
        (net, "m", "--trainable --loss mse", {"trainable": True, "loss": "mse"}),
        (recurrent, "gru", "--state new=h", {"state": {"new": "h"}}),
    ):
        ks.export_c(model, "expected.h", "mine", **arguments)
        assert kestrel.json(f"convert {source}.safetensors -o out.inc --to c --name mine {options}")["format"] == "c"
        assert Path("out.inc").read_text() == Path("expected.h").read_text()
    net.fit(rows, rows[:, :3], epochs=1, progress=False)
    net.save("m.safetensors")
    whole, stripped = (kestrel.json(f"convert m.safetensors -o c.safetensors {o}") for o in ("", "--no-checkpoint"))
    assert whole["file_bytes"] == os.path.getsize("m.safetensors") > stripped["file_bytes"]
    assert_array_equal(ks.load("c.safetensors").predict(rows), net.predict(rows))


def test_onnx_goes_out_and_in_and_takes_sizes_for_free_dimensions(kestrel, rows):
    onnx = pytest.importorskip("onnx")
    x = ks.Input((3, 6))
    ks.Network.from_graph(x, ks.tanh(x)).save("m.safetensors")
    kestrel("convert m.safetensors -o m.ONNX")
    model = onnx.load("m.ONNX", format="protobuf")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "time"
    onnx.save(model, "m.onnx")
    assert kestrel.fails("info m.onnx").endswith("give their sizes: --dim time=SIZE")
    assert kestrel.fails("info m.onnx --dim tim=9").startswith("m.onnx: --dim names ['tim']")
    assert_allclose(kestrel.json("predict m.onnx x.npy --dim time=9")["outputs"]["output"], np.tanh(rows), atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}_int8.tflite" for name in ("anomaly", "keyword", "resnet")),
        *(f"{name}.onnx" for name in ("dtln_1", "go1_policy", "godot_ppo", "godot_sac", "silero_vad", "tron1_policy")),
    ],
)
def test_real_models_are_converted_described_and_run(kestrel, shared, name):
    pytest.importorskip("onnx" if name.endswith("onnx") else "ai_edge_litert")
    net, generator = ks.load(shared / "models" / name), np.random.default_rng(0)
    x = {name: generator.random([dim or 3 for dim in shape]) for name, shape in net.inputs.items()}
    np.savez("x.npz", **x)
    kestrel("convert -o m.safetensors", shared / "models" / name)
    facts = kestrel.json("info m.safetensors")
    assert sum(layer["parameters"] for layer in facts["layers"]) == facts["parameters"] > 0
    results = kestrel.json("predict m.safetensors x.npz")["outputs"]
    for output, expected in net.run(x).items():
        assert_array_equal(np.float32(results[output]), expected)


def test_a_real_model_is_quantized_and_reads_real_digits(kestrel, shared):
    pytest.importorskip("onnx")
    images, labels = (shared / "data" / "mnist" / f"t10k-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
    model = shared / "models" / "mnist_cntk.onnx"
    kestrel("quantize -o q.safetensors --reshape --divide 255 --rows 100", model, images)
    np.save("x.npy", ks.datasets.read_idx(images)[:300])
    kestrel("predict q.safetensors x.npy --reshape --divide 255 --argmax -o y.npy")
    assert np.mean(np.load("y.npy") == ks.datasets.read_idx(labels)[:300]) > 0.97


def test_a_command_imports_only_what_it_needs(net):
    code = "import sys; from kestrel.cli import main; main(['info', 'm.safetensors']); print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, **PYTHON).stdout.split())
    assert "kestrel.cli.info" in loaded
    unneeded = ("cli.data", "cli.bench", "datasets", "export", "interop", "layers", "quantization", "training")
    assert loaded & {"tqdm", "pooch", "onnx", *(f"kestrel.{name}" for name in unneeded)} == set()


@pytest.mark.parametrize(("name", "start"), [("KESTREL_ISA", ["-m", "kestrel"]), ("KESTREL_THREADS", ["bin/kestrel"])])
def test_a_bad_setting_in_the_environment_is_one_line(kestrel, name, start):
    Path("bin").mkdir()
    Path("bin/kestrel").write_text("from kestrel.cli import main; main()")  # as an installer writes it
    settings = PYTHON | {"env": PYTHON["env"] | {name: "bad"}}
    result = subprocess.run([sys.executable, *start, "info", "m.safetensors"], capture_output=True, **settings)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"kestrel: {name} ") and "'bad'" in line


@pytest.mark.skipif(os.name != "posix", reason="a closed pipe is an ordinary error on Windows")
def test_a_closed_pipe_ends_the_process_quietly(net):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kestrel", "predict", "m.safetensors", "x.npy"]
    with open(writer, "w") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, **PYTHON)
    assert (result.returncode, result.stderr) == (141, "")
