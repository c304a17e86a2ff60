"""The header as C: its names, its symbols, its options and its self-test."""

import re
import subprocess

import numpy as np
import pytest

import kestrel as ks

pytestmark = pytest.mark.native
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


@pytest.mark.parametrize(
    "names",
    [
        ["a */ #error no /*", "b\\\n#error no", "??/", "é\u202e\ud800"],
        ["int", "arena", "rate", "9"],
        ["a.b", "a_b", "A-B", "x" * 5000],
        ["$x", "@y", "model_step0", "{0} %s"],
    ],
)
def test_any_names_stay_text(names, build):
    inputs = {name: ks.Input(i + 1) for i, name in enumerate(names)}
    outputs = {name + "!": x * 2 for name, x in inputs.items()}
    program = build(ks.Network.from_graph(inputs, outputs))
    program.check()
    assert max(map(len, program.text.splitlines())) < 400


def test_class_labels_are_listed_and_outputs_are_their_indices(build):
    pytest.importorskip("skl2onnx")
    from sklearn.neural_network import MLPClassifier

    x, labels = np.float32([[0, 0], [5, 0], [0, 5]]), ["*/ a", "b", "c\n"]
    program = build(ks.from_sklearn(MLPClassifier((8,), solver="lbfgs", random_state=0).fit(x, labels)))
    assert 'Classes, by index: "%2A/ a", "b", "c%0A"' in program.text
    assert program.predict(x)[0].argmax(1).tolist() == [0, 1, 2]


def test_sizes_count_elements_and_the_comment_gives_memory(tmp_path):
    a, b = ks.Input((2, 3), "obs/joints"), ks.Input(4, "Goal")
    h = ks.relu(ks.Dense(8)(ks.Flatten()(a)))
    ks.export_c(ks.Network.from_graph([a, b], ks.Dense(4, bias=False)(h) + b, seed=0), tmp_path / "a.h", "arm")
    text = (tmp_path / "a.h").read_text()
    assert (
        "void arm_predict(const float *input_obs_joints, const float *input_goal, float *output, void *arena);" in text
    )
    for line in ("INPUT_SIZE 6", "INPUT_OBS_JOINTS_SIZE 6", "INPUT_GOAL_SIZE 4", "OUTPUT_SIZE 4", "ARENA_BYTES 32"):
        assert f"#define ARM_{line}\n" in text
    comment = text[: text.index("*/")]
    assert re.search(rf"float\[2\]\[3\].*Flash: {4 * (48 + 8 + 32)} bytes.*RAM: +32 bytes", comment, re.DOTALL)
    assert not re.search("softmax|quantize|arm_init|arm_dot", text)


def test_two_models_link_into_one_c_plus_plus_program_with_no_mutable_data(tool, integer_cnn, tmp_path):
    ks.export_c(integer_cnn, tmp_path / "a.h", "first")
    ks.export_c(ks.Network([3, 4, 2], output="softmax", seed=0), tmp_path / "b.h", "second", trainable=True)
    includes = '#include "a.h"\n#include "b.h"\n'
    (tmp_path / "both.c").write_text("#define FIRST_IMPLEMENTATION\n#define SECOND_IMPLEMENTATION\n" + includes * 2)
    (tmp_path / "main.cpp").write_text(
        includes + "float a[FIRST_ARENA_BYTES / 4], b[SECOND_ARENA_BYTES / 4];\n"
        "int main() { return first_self_test(a) + second_self_test(b); }\n"
    )
    tool("gcc", "-std=c99", *STRICT, "-Wvla", "-fno-stack-protector", "-c", "both.c", cwd=tmp_path)
    tool("g++", *STRICT, "-fsyntax-only", "-xc++", "both.c", cwd=tmp_path)
    tool("g++", *STRICT, "main.cpp", "both.o", "-o", "main", cwd=tmp_path)
    tool(tmp_path / "main")
    symbols = [line.split()[-2:] for line in tool("nm", tmp_path / "both.o").decode().splitlines()]
    assert {name for kind, name in symbols if kind == "U"} <= {"expf", "logf", "memset", "memcpy"}
    assert all(kind in "Ttr" and name.startswith(("first_", "second_")) for kind, name in symbols if kind != "U")
    macros = re.findall(r"#define (\w+)", (tmp_path / "a.h").read_text())
    assert [macro for macro in macros if not macro.startswith("FIRST_")] == []


@pytest.mark.parametrize("quantized", [False, True])
def test_the_self_test_fails_once_the_arithmetic_is_wrong(quantized, tool, shaken, tmp_path):
    net = shaken(ks.Network([8, 8, 4], seed=0))
    ks.export_c(ks.quantize(net, np.eye(8)) if quantized else net, tmp_path / "model.h")
    main = "float arena[MODEL_ARENA_BYTES / 4];\nint main(void) { return model_self_test(arena); }\n"
    right = (tmp_path / "model.h").read_text() + main
    for text, status in (
        (right, 0),
        (right.replace("sums[j] +", "-sums[j] +").replace("-sums[j] +=", "sums[j] +="), 1),
    ):
        (tmp_path / "main.c").write_text(text)
        tool("gcc", *STRICT, "-DMODEL_IMPLEMENTATION", "-DMODEL_NO_FLOAT", "main.c", "-lm", cwd=tmp_path)
        assert subprocess.run(tmp_path / "a.out", check=False).returncode == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "C identifier") for name in ("", "2x", "my model", "_x", "a__b", "x\n", "é", None)),
        ({"loss": "mse"}, "trainable=True"),
        ({"trainable": True, "loss": "msee"}, "must be one of"),
        ({"state": {"nothing": "h"}}, "each key of state"),
        ({"state": {"new_h": "h"}, "trainable": True}, "not both"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(options, message, tmp_path):
    x, h = ks.Input(2, "x"), ks.Input(2, "h")
    net = ks.Network.from_graph([x, h], {"y": ks.Dense(1)(h), "new_h": x + h})
    with pytest.raises(ValueError, match=message):
        ks.export_c(net, tmp_path / "model.h", **options)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_or_trained_is_named(integer_cnn, tmp_path):
    with pytest.raises(TypeError, match="takes a Network, got str"):
        ks.export_c("model.onnx", tmp_path / "model.h")
    with pytest.raises(ValueError, match="no weights to train"):
        ks.export_c(integer_cnn, tmp_path / "model.h", trainable=True)


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
def test_fast_maths_is_refused_unless_the_floating_point_is_left_out(flag, tool, tmp_path):
    ks.export_c(ks.quantize(ks.Network([2, 3], seed=0), [[0, 1], [1, -1]]), tmp_path / "model.h")
    command = ["gcc", "-fsyntax-only", flag, "-xc", tmp_path / "model.h"]
    tool(*command)
    tool(*command, "-DMODEL_IMPLEMENTATION", "-DMODEL_NO_FLOAT")
    tool(*command, "-DMODEL_IMPLEMENTATION", "-fno-fast-math")
    assert b"-fno-fast-math" in subprocess.run([*command, "-DMODEL_IMPLEMENTATION"], capture_output=True).stderr
