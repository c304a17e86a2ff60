"""Real models under every compiler and sanitizer, and on microcontrollers. Run with `pytest -m toolchains`."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import kestrel as ks

pytestmark = [pytest.mark.toolchains, pytest.mark.native]
EXAMPLES = Path(__file__).parents[2] / "examples"
FLOAT_MODELS = ["go1_policy", "tron1_policy", "godot_ppo", "godot_sac", "mnist_cntk", "dtln_1", "silero_vad"]
MULTIPLY_ADDS = {"anomaly_int8": 264_192, "keyword_int8": 2_656_768, "resnet_int8": 12_501_632}
MODELS = [*(f"{name}.onnx" for name in FLOAT_MODELS), *(f"{name}.tflite" for name in MULTIPLY_ADDS)]
CORTEX_M = ["arm-none-eabi-gcc", "-mthumb"]
ON_THE_BOARD = """
#define MODEL_IMPLEMENTATION
#include "model.h"
static uint32_t arena[MODEL_ARENA_BYTES / 4];
int main(void) { return model_self_test(arena); }
"""

each_compiler = pytest.mark.parametrize("compiler", ["gcc", "clang"])


@pytest.fixture
def board(tool, script):
    tool("qemu-system-arm", "--version")
    return script("examples/firmware/board.py")


@each_compiler
@pytest.mark.parametrize("model", MODELS)
def test_shared_models_run_clean_in_their_exact_arena(model, compiler, shared, build):
    build(ks.load(shared / "models" / model), compiler, sanitize=True).check()


@each_compiler
@pytest.mark.parametrize("model", ["mlp", "residual", "tanh", "cnn", "xor"])
def test_example_networks_run_clean_in_their_exact_arena(model, compiler, script, build, shaken):
    if model == "xor":
        program = build(
            shaken(ks.Network([2, 2, 1], "sigmoid", "sigmoid", seed=0)), compiler, sanitize=True, trainable=True
        )
        costs, _ = program.train([[0, 1]] * 2, [[1]] * 2)
        assert costs[1] < costs[0]
    else:
        recipe = script("examples/mnist.py")["RECIPES"][model]
        program = build(shaken(recipe.build(recipe.hidden, 0)), compiler, sanitize=True)
    program.check()


@pytest.mark.parametrize("compiler", ["gcc", "clang", "g++", "clang++"])
@pytest.mark.parametrize("level", ["-O0", "-Os", "-O3"])
def test_every_language_and_level_of_optimisation(compiler, level, build, integer_cnn, shaken):
    build(integer_cnn, compiler, [level]).check()
    x = ks.Input((5, 3))
    h = ks.GRU(19)(ks.MaxPool1D(2)(ks.gelu(ks.Conv1D(6, 2)(x))))
    build(shaken(ks.Network.from_graph(x, [ks.log_softmax(h), h.apply("argmax")], seed=0)), compiler, [level]).check()


@each_compiler
@pytest.mark.parametrize("flags", [["-O1"], ["-O1", "-U__SSE2__", "-U__ARM_NEON"]], ids=["lanes", "scalar"])
def test_both_portable_integer_products_run_clean(compiler, flags, build, integer_cnn):
    build(integer_cnn, compiler, flags, sanitize=True).check()


@pytest.mark.parametrize("model", ["dtln_1", "silero_vad"])
def test_recurrent_models_carry_their_state(model, shared, build):
    net = ks.load(shared / "models" / f"{model}.onnx")
    state = {list(net.outputs)[1]: list(net.inputs)[1]}
    program, stream = build(net, flags=["-O2"], state=state), net.stream(state)
    frames = np.abs(program.rows(30)[0])
    expected = np.array([stream.step(frame).ravel() for frame in frames])
    np.testing.assert_allclose(program.predict(frames)[0], expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_the_firmware_reads_digits_as_python_does(tool, board, tmp_path):
    lines = tool(sys.executable, EXAMPLES / "firmware" / "digits.py", "--out", tmp_path).decode().splitlines()
    assert lines[0].split()[1] == lines[1].split()[1]
    assert int(re.fullmatch(r"(\d+) of 100 right", lines[2])[1]) >= 95


@pytest.mark.parametrize("model", MULTIPLY_ADDS)
def test_instructions_and_memory_on_a_cortex_m4(model, tool, board, shared):
    """The emulator's counts are the same on every run and every machine."""
    table = tool(sys.executable, EXAMPLES / "firmware" / "count.py", shared / "models" / f"{model}.tflite").decode()
    instructions, code, _, arena = map(int, table.splitlines()[-1].replace(",", "").split("|")[2:-1])
    assert MULTIPLY_ADDS[model] < instructions <= 2.2 * MULTIPLY_ADDS[model]
    if model == "anomaly_int8":
        assert instructions <= 385_000
        assert code <= 4000
        assert arena <= 1500


@pytest.mark.parametrize("flags", [["-O0"], ["-Os"], ["-O3", "-ffp-contract=fast"], ["-U__ARM_FEATURE_DSP"]])
def test_ragged_tiles_pass_their_self_test_on_the_board(flags, board, integer_cnn, tmp_path):
    ks.export_c(integer_cnn, tmp_path / "model.h")
    (tmp_path / "main.c").write_text(ON_THE_BOARD)
    assert board["run"](tmp_path, tmp_path / "main.c", *flags) == ""


@pytest.mark.parametrize("level", ["-Os", "-O3"])
def test_real_convolutions_pass_their_self_test_on_the_board(level, board, shared, tmp_path):
    ks.export_c(ks.load(shared / "models" / "resnet_int8.tflite"), tmp_path / "model.h")
    (tmp_path / "main.c").write_text(ON_THE_BOARD)
    assert board["run"](tmp_path, tmp_path / "main.c", level) == ""


def test_a_float_model_passes_its_self_test_on_the_board(board, shared, tmp_path):
    ks.export_c(ks.load(shared / "models" / "mnist_cntk.onnx"), tmp_path / "model.h")
    (tmp_path / "main.c").write_text(ON_THE_BOARD)
    assert board["run"](tmp_path, tmp_path / "main.c") == ""


@pytest.mark.parametrize(
    ("compiler", "has_dsp"),
    [
        ([*CORTEX_M, "-mcpu=cortex-m0"], False),
        ([*CORTEX_M, "-mcpu=cortex-m7"], True),
        (["clang", "--target=thumbv7em-none-eabi", "-mcpu=cortex-m4"], True),
        (["riscv64-unknown-elf-gcc", "-march=rv32imc", "-mabi=ilp32"], False),
    ],
    ids=["m0", "m7", "m4-clang", "rv32"],
)
def test_int8_builds_freestanding_with_no_floating_point(compiler, has_dsp, tool, integer_cnn, tmp_path):
    ks.export_c(integer_cnn, tmp_path / "model.h")
    (tmp_path / "main.c").write_text(ON_THE_BOARD)
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-O2", "-ffreestanding", "-DMODEL_NO_FLOAT", "main.c"]
    tool(*compiler, *flags, "-c", cwd=tmp_path)
    needed = tool("nm", "--undefined-only", "--format=just-symbols", tmp_path / "main.o").decode().split()
    assert [name for name in needed if not re.fullmatch(r"(__aeabi_)?(mem\w+|lmul|uidiv|unwind\w+)", name)] == []
    assert (b"smlad" in tool(*compiler, *flags, "-S", "-o", "-", cwd=tmp_path)) == has_dsp
