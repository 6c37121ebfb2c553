"""The CUDA kernel under NVRTC and the sanitizers, the real CuPy, and `python -m vmapnets check`."""

import inspect
import json
import operator
import os
import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import vmapnets as vn
from tests import cards
from tests.emulation import cupy
from tests.support import ROOT, has_gpu, regression, run_python, train
from vmapnets._check import cases
from vmapnets._engines.cuda import card, shaped
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP, Kernel
from vmapnets._engines.cuda.work import H100, T4
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._rules.losses import LOSSES


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_nvrtc_builds_the_cuda_kernels_with_no_spills_and_tight_products(architecture):
    from bench import nvrtc

    builds = {
        variant: nvrtc.build(architecture, Kernel(variant)) for variant in (ON_CHIP, OFF_CHIP)
    }
    for variant, built in builds.items():
        spills = {name: used.spilled_bytes for name, used in built.usage.items()}
        assert spills == {f"{job}_{variant}": 0 for job in ("train", "judge", "to_pairs")}
        assert max(used.registers for used in built.usage.values()) <= 128  # as `Chip` assumes
        listing = nvrtc.disassembly(built.binary, f"train_{variant}")
        assert not re.search(r"\bD(ADD|FMA)", listing)  # CUDA's sine has a DMUL, for huge arguments
    built = builds["on_chip"]
    shares = nvrtc.multiply_add_shares(built.binary, "train_on_chip")
    assert len(shares) == 4 and min(shares) >= 0.7
    for loop in nvrtc.product_loops(nvrtc.disassembly(built.binary, "train_on_chip")):
        loads = [name for name in loop if name.startswith("LD")]
        assert len(loads) == 8 and all("LDS" in name and "128" in name for name in loads)


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 120])
def test_nvrtc_builds_cuda_kernels_for_a_shape_with_every_feature_and_no_spills(architecture):
    from bench import nvrtc

    chip = H100 if architecture in (80, 90) else T4  # which decides how many registers there are
    for widths, activation, loss in [
        ((6, 4, 4, 2), "gelu", "gaussian"),
        ((16, 32, 30, 1), "relu", "mse"),
    ]:
        block = shaped.block_for(
            DenseArchitecture(widths, activation, LOSSES[loss], "adam"), 64, chip
        )
        built = nvrtc.build(architecture, block.kernel)
        used = built.usage["train_shaped"]
        assert used.spilled_bytes == 0
        assert used.registers * block.threads * block.resident <= 2**16
        assert used.stack_bytes <= 32  # which CUDA's sine takes. More would be an array of ours


def sanitized(sanitizers, library, code="from tests.workout import main; main()"):
    """Python is not built with them, so their run-time library has to be loaded first."""
    cards.require_a_compiler()
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in (library, "libstdc++.so")
    ]
    environment = cards.EMULATING | {
        "EMULATED_SANITIZERS": sanitizers,
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # Older sanitizers do not start where Linux spreads addresses widely. A container may insist.
    unspread = ["setarch", platform.machine(), "-R"]
    is_allowed = subprocess.run([*unspread, "true"], capture_output=True).returncode == 0
    preloading = ["env", f"LD_PRELOAD={' '.join(libraries)}"]
    return run_python(code, through=[*unspread * is_allowed, *preloading], **environment)


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizers", "library"), [("address,undefined", "libasan.so"), ("thread", "libtsan.so")]
)
def test_the_cuda_kernel_is_clean_under_the_sanitizers(sanitizers, library):
    found = sanitized(sanitizers, library)
    assert "The workout passed on an emulated card" in found.stdout
    assert "Sanitizer" not in found.stderr


def why_not_sanitized(command):
    """Return why the tool cannot watch even a trivial use of the card, as in some sandboxes."""
    if not shutil.which(command[0]):
        return f"needs {command[0]}"
    trivial = "import cupy; cupy.cuda.Memory(1)"
    found = subprocess.run(
        [*command, sys.executable, "-c", trivial], capture_output=True, text=True
    )
    is_refused = found.returncode or "not supported" in found.stdout.lower()
    return f"{command[0]} refuses this device: {found.stdout}" if is_refused else ""


@pytest.mark.linux
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "needs"),
        ("echo 'Error: Device not supported'", "refuses"),
        ("exit 9", "refuses"),
        ("echo 'ERROR SUMMARY: 0 errors'", "^$"),
    ],
)
def test_a_sanitizer_that_is_missing_or_refuses_the_device_is_told_apart(tmp_path, script, cause):
    tool = tmp_path / "compute-sanitizer"
    if script:
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o700)
    assert re.search(cause, why_not_sanitized([str(tool)]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_cuda_kernel_is_clean_under_compute_sanitizer(tool):
    cards.require_a_card()
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
    if cause := why_not_sanitized(command):
        pytest.skip(cause)
    found = subprocess.run(
        [*command, sys.executable, "-m", "tests.workout"], cwd=ROOT, capture_output=True, text=True
    )
    assert found.returncode == 0, found.stdout + found.stderr
    assert "The workout passed" in found.stdout


def test_all_that_stands_in_for_cupy_is_in_the_real_one_for_cuda():
    """As far as it can be told without a driver: the names, and those of the arguments."""
    real = pytest.importorskip("cupy")
    for name, value in vars(cupy.cuda).items():
        for part in vars(value) if isinstance(value, type(cupy.cuda)) else ["__name__"]:
            assert operator.attrgetter(f"{name}.{part}")(real.cuda)
    for name in ("Device", "Event", "Stream", "MemoryPool", "MemoryPointer"):
        methods = {n for n, v in vars(getattr(cupy, name)).items() if inspect.isfunction(v)}
        assert methods - {"drain", "_has_room", "_keep"} <= set(dir(getattr(real.cuda, name)))
    assert all(
        f"{argument} (bool)" in real.cuda.Event.__doc__ for argument in ("block", "disable_timing")
    )
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_the_real_cupy_says_why_there_is_no_card_for_cuda():
    pytest.importorskip("cupy")
    with pytest.raises(card.NoCard, match="no NVIDIA driver|finds no card|driver is for CUDA"):
        card.cards()


def check(tmp_path, before="", **environment):
    """The status, the output and the verdicts. Each process of the check runs `before` first."""
    environment |= cards.in_every_process(before, tmp_path)
    found = subprocess.run(
        [sys.executable, "-m", "vmapnets", "check"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    kept = [json.loads(file.read_text()) for file in tmp_path.glob("*/check-*.json")]
    return found.returncode, found.stdout, kept


@pytest.mark.slow
def test_the_check_passes_on_cuda_and_keeps_its_verdict_and_rates(tmp_path):
    status, output, (kept, *_) = check(tmp_path, EMULATED_CARDS="2")
    assert status == 0, output
    assert "gpu:1: an emulated card, 4.3 GB, driver for CUDA 13.0" in output
    assert output.count("  ok: ") == 13 and "on the CPU." in output
    assert output.endswith("Passed: cuda.\n")
    assert kept["passed"] and kept["paces"][1] > 1


# Each with the start of the case that must find it. Those of one list do not hide each other.
FAULTS = [
    [
        ("weights, dropout", "slope *= factor", "slope *= how.scale"),
        ("classes", "terms.at[RIGHT] = right", "terms.at[RIGHT] = 0 * right"),
        ("one batch", "is_gathered = false", "is_gathered = has_one_chunk"),
        ("blocks", "(has_gradient) it.gradient =", "(false) it.gradient ="),
    ],
    [("blocks", "done + row] = outputs[copy]", "done + row] = 0")],
    [("blocks", "[closed] = train_loss", "[closed] = 7")],
    [("kernels for one shape", "gradient[at] += row.below", "gradient[at] = row.below")],
]


@pytest.mark.slow
@pytest.mark.parametrize("faults", FAULTS, ids=["training", "outputs", "history", "registers"])
def test_the_check_fails_where_cuda_computes_something_else(tmp_path, faults):
    status, output, (kept, *_) = check(tmp_path, cards.with_faults(*(f[1:] for f in faults)))
    assert status == 1 and not kept["passed"] and "FAILED: cuda." in output
    failed = re.findall("(?:MISMATCH|DOES NOT REPEAT): (.*)", output)
    assert all(any(name.startswith(case) for name in failed) for case, *_ in faults), output


@pytest.mark.slow
def test_the_check_outlives_a_crash_in_cuda(tmp_path):
    crash = "import cupy, os; cupy.Event.synchronize = lambda self: os.abort()"
    status, output, (kept, *_) = check(tmp_path, crash)
    assert status == 1 and not kept["passed"] and "died with the status -6" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("import sys; sys.modules['cupy'] = None", "CuPy is not installed"),
        ("import cupy; cupy.machine.driver = 0", "there is no NVIDIA driver"),
        ("import cupy; cupy.machine.cards = 0", "the NVIDIA driver finds no card"),
    ],
)
def test_the_check_says_what_cuda_lacks(tmp_path, before, words):
    status, output, kept = check(tmp_path, before)
    assert (status, kept) == (1, [])
    assert words in output and "No GPU can be used here" in output


def test_the_check_of_cuda_takes_one_member_in_a_hundred_further_off_and_never_nan():
    apart = np.full(200, 1e-6)
    apart[:2] = 0.01
    assert cases.agrees(apart)
    assert not cases.agrees(apart[:100]) and not cases.agrees(apart * 5)
    mlps = vn.grid(hidden=(4,), optimizer="sgd", lr=[0.01, 1e30], epochs=2)
    with pytest.warns(UserWarning, match="diverged"):
        blown = train(mlps, *regression())
    assert cases.differences(blown, train([mlps[0]] * 2, *regression())).tolist() == [0, np.inf]
