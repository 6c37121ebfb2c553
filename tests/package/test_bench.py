"""`make gpu` loses no more than the step that goes wrong."""

import subprocess
import sys

from bench import gpu
from bench.gpu import Step
from tests.support import ROOT


def test_the_cuda_engine_is_timed_first_and_alone():
    first, *rest = gpu.steps([])
    assert first.arguments[first.arguments.index("--contenders") + 1].endswith("cuda")
    assert len({step.name for step in rest}) == len(rest)


def test_the_steps_outlive_one_that_fails_hangs_or_lacks_a_package(capfd):
    codes = {"fails": "raise SystemExit(3)", "lacks": "import absent", "runs": "print('a timing')"}
    hangs = Step("hangs", 0.2, ["-c", "import time; time.sleep(1000)"])
    steps = [hangs, *(Step(name, 100, ["-c", code]) for name, code in codes.items())]
    assert list(gpu.run_all(steps, 1000).values()) == [
        "stopped after 0 s",
        "failed with the status 3",
        "failed with the status 1",
        "ok",
    ]
    assert "a timing" in capfd.readouterr().out
    assert gpu.run_all(steps[:1], 0) == {"hangs": "no time left"}


def test_the_gpu_tests_are_collected_without_the_packages_that_others_need(tmp_path):
    (tmp_path / "test_other.py").write_text("import absent")
    (tmp_path / "test_card.py").write_text("import pytest\n@pytest.mark.gpu\ndef test(): pass")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-c", "pyproject.toml"]
    found = subprocess.run(
        [*command, "-m", "gpu", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert "1 passed, 1 skipped" in found.stdout
