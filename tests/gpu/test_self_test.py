"""The first use of a card: it is tested in a child process, and used only if it passes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import vmapnets as vn
from tests import cards
from tests.emulation import cupy, pynvml
from tests.support import assert_same_members, regression, run_python, train
from vmapnets._engines import self_test, startup, verdicts
from vmapnets._engines.cuda import card
from vmapnets._engines.cuda import engine as costs
from vmapnets._engines.cuda.engine import subject
from vmapnets._engines.self_test import Outcome
from vmapnets._engines.verdicts import Verdict
from vmapnets._run.planning import idle_gpu

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = regression(200, 6)
FEW = vn.grid(hidden=[(3,), (20, 9)], activation="tanh", epochs=2)
MANY = vn.grid(hidden=(32, 32), activation="tanh", epochs=30, patience=None, seed=range(40))


def verdict():
    return verdicts.of(subject(card.cards()[0], "on_chip"))


@pytest.fixture
def tempting(machine, monkeypatch):
    """A card that is large and quick to start, so that a short call is long enough to gain."""
    monkeypatch.setitem(cupy.PROPERTIES, "multiProcessorCount", 400)
    monkeypatch.setattr(costs, "START_SECONDS", 0)
    return machine


@pytest.fixture
def passing(monkeypatch):
    """Self-tests pass at once, with no process. This lists the variants that were tested."""
    tested = []

    def run(engine, index, length, variants):
        tested.extend(variants)
        return Outcome([], Verdict(True))

    monkeypatch.setattr(self_test, "run", run)
    return tested


def test_an_untested_card_is_tested_once_and_used(machine, children, monkeypatch):
    study = train(FEW, X, Y, device="gpu")
    assert "Trained on gpu:0 (2 members, cuda engine)" in str(study)
    assert_same_members(study, train(FEW, X, Y), 1e-4)
    monkeypatch.setattr(card, "_found", {})  # as in a later process
    train(FEW, X, Y, device="gpu")
    assert children == [("cuda", "0", "short", "on_chip")]


@pytest.mark.slow
def test_the_threads_train_while_the_card_is_tested_and_it_joins_them(tempting, monkeypatch):
    expected = train(MANY, X, Y)
    seen = cards.hold_the_threads(monkeypatch, until=lambda: bool(tempting.launches))
    study = train(MANY, X, Y, device="auto", threads=1)
    assert seen[0] is False and tempting.launches and verdict().passed
    assert_same_members(study, expected, 1e-3)


def test_only_the_kernels_that_are_needed_are_compiled_and_tested(machine, passing):
    train(FEW, X, Y, device="gpu")
    assert passing == ["on_chip"] and len(machine.compiled) == 1
    train([*FEW, vn.MLP(hidden=(300, 300), epochs=1)], X[:30], Y[:30], device="gpu")
    assert passing == ["on_chip", "off_chip"] and len(machine.compiled) == 2


def test_an_engine_that_the_user_names_is_not_tested(machine, children):
    train(FEW, X, Y, engine="cuda", device="gpu")
    assert machine.launches and not children and verdict() is None


def test_short_calls_come_to_use_the_card_once_they_have_paid_for_its_start(
    machine, passing, monkeypatch
):
    monkeypatch.setitem(cupy.PROPERTIES, "multiProcessorCount", 400)
    monkeypatch.setattr(idle_gpu, "LEAST_CALL_SECONDS", 0)
    train(MANY, X, Y)
    assert idle_gpu.seconds() == 0  # a call that may not use a GPU does not count
    train(MANY, X, Y, device="auto")
    assert idle_gpu.seconds() > 0 and not card.known_cards()
    idle_gpu.add(costs.START_SECONDS)
    train(MANY, X, Y, device="auto")
    cards.wait_for_startups()
    machine.launches.clear()
    cards.hold_the_threads(monkeypatch, until=lambda: bool(machine.launches))
    train(MANY, X, Y, device="auto", threads=1)
    assert machine.launches and passing == ["on_chip"]


def test_calls_too_short_to_gain_never_start_the_card(machine):
    idle_gpu.add(1000)
    train(FEW, X, Y, device="auto")
    assert not card.known_cards()


# One build of the kernel has all three faults, and the variable FAULT picks one of them.
MISBEHAVING = cards.with_faults(
    ("constexpr unsigned QUAD", "\n#include <cstdlib>\nconstexpr unsigned QUAD"),
    (
        "terms.at[RIGHT] = right",
        """for (volatile bool hangs = *getenv("FAULT") == 'h'; hangs;) {}
        if (*getenv("FAULT") == 'c') __builtin_trap();
        terms.at[RIGHT] = 0 * right""",
    ),
)
IMPATIENT = "from vmapnets._check import trial; trial.CALL_SECONDS['cuda'] = 10"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong", "its results differ from the CPU's in the case 'classes"),
        ("hang", "it hung, and was stopped"),
        ("crash", "its process died with the status -"),
    ],
)
def test_a_faulty_kernel_is_left_out_and_the_study_is_right(
    tempting, children, monkeypatch, tmp_path, fault, words
):
    expected = train(MANY, X, Y)
    (tmp_path / "sitecustomize.py").write_text(MISBEHAVING + IMPATIENT * (fault == "hang"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FAULT", fault)
    cards.hold_the_threads(monkeypatch, until=lambda: bool(idle_gpu._warned))
    with pytest.warns(UserWarning, match=f"failed its test on an emulated card: {words}"):
        study = train(MANY, X, Y, device="auto", threads=1)
    assert_same_members(study, expected, 1e-4)
    assert_same_members(train(MANY, X, Y, device="auto"), expected, 1e-4)  # with no second warning
    with pytest.raises(RuntimeError, match=f"device='gpu', but .*{words}.*vmapnets check"):
        train(FEW, X, Y, device="gpu")
    assert len(children) == 1 and not tempting.launches


@pytest.mark.parametrize(
    ("child", "words"),
    [
        ("raise SystemExit('no such library')", r"died with the status 1 \(no such library\)"),
        (None, "does not start"),
    ],
)
def test_a_test_that_cannot_run_blames_no_result_and_is_not_kept(
    machine, monkeypatch, child, words
):
    monkeypatch.setattr(self_test, "_CHILD", child or "")
    monkeypatch.setattr(sys, "executable", sys.executable if child else "/no/such/python")
    with pytest.raises(RuntimeError, match=f"could not be tested on an emulated card: .*{words}"):
        train(FEW, X, Y, device="gpu")
    assert not verdicts.cache_folder().exists()
    assert set(train(FEW, X, Y, device="gpu", engine="cuda").table()["engine"]) == {"cuda"}


@pytest.mark.posix
def test_a_test_that_someone_kills_is_not_held_against_the_card(monkeypatch):
    report = self_test.REPORT + json.dumps({"subjects": [list("abcde")]})
    monkeypatch.setattr(
        self_test, "_CHILD", f"import os; print({report!r}); os.kill(os.getpid(), 9)"
    )
    subjects, found = self_test.run("cuda", 0, "short", [])
    assert subjects and found.passed is None


def test_a_test_that_cannot_run_leaves_the_kernels_that_have_passed(machine, monkeypatch):
    verdicts.keep(subject(card.cards()[0], "on_chip"), Verdict(True))
    monkeypatch.setattr(self_test, "run", lambda *_: Outcome([], Verdict(None, cause="it is busy")))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="could not be tested .*it is busy"):
            train(vn.MLP(hidden=(300, 300), epochs=1), X[:30], Y[:30], device="gpu")
        assert set(train(FEW, X, Y, device="gpu").table()["engine"]) == {"cuda"}


def test_a_new_driver_is_tested_anew(machine, monkeypatch):
    cards.keep(Verdict(False, cause="it hung"))
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "newer")
    assert verdict() is None


def test_a_verdict_that_cannot_be_written_lasts_for_the_process(machine, passing, monkeypatch):
    monkeypatch.setattr(verdicts, "replacing", cards.fail_with(PermissionError(13, "Read-only")))
    for _ in range(2):
        assert set(train(FEW, X, Y, device="gpu").table()["engine"]) == {"cuda"}
    assert passing == ["on_chip"]


def test_threads_that_meet_an_untested_card_together_share_one_test(machine, passing):
    with ThreadPoolExecutor(3) as pool:
        studies = list(pool.map(lambda _: train(FEW, X, Y, device="gpu"), range(3)))
    assert passing == ["on_chip"]
    assert_same_members(studies[0], studies[2])


def test_an_executors_worker_tests_its_own_card(machine, passing):
    with ThreadPoolExecutor(1) as pool:
        study = train(FEW, X, Y, device="gpu", executor=pool)
    assert set(study.table()["engine"]) == {"cuda"} and passing == ["on_chip"]


def test_a_preparation_that_failed_is_tried_again():
    with pytest.raises(OSError, match="once"):
        startup.begin("key", "", cards.fail_with(OSError("once"))).finish()
    startup.begin("key", "", lambda: None).finish()


PRELUDE = """
import sys, warnings, vmapnets as vn
from tests.support import *
warnings.simplefilter("error", UserWarning)
X, y = regression(200, 6)
few = vn.grid(hidden=(5,), epochs=2, seed=range(3))
endless = vn.grid(hidden=(32, 32), epochs=50_000, patience=None, seed=range(200))
"""
ON_THE_CARD = PRELUDE + "print(*set(train(few, X, y, device='gpu').table()['engine']))"


def kept(folder):
    return [json.loads(file.read_text())["passed"] for file in folder.glob("vmapnets/check-*")]


@pytest.mark.slow
def test_two_processes_meet_an_untested_card_together(tmp_path):
    environment = cards.in_every_process("", tmp_path)
    with ThreadPoolExecutor(2) as pool:
        both = pool.map(lambda _: run_python(ON_THE_CARD, **environment).stdout, range(2))
    assert list(both) == ["cuda\n"] * 2 and kept(tmp_path) == [True]


@pytest.mark.slow
def test_a_cache_folder_that_cannot_be_made_loses_only_the_verdict(tmp_path):
    (file := tmp_path / "file").touch()  # permissions would not stop the root user
    environment = cards.in_every_process("", tmp_path) | {"NUMBA_CACHE_DIR": str(file)}
    assert run_python(ON_THE_CARD, **environment).stdout == "cuda\n"


UNTIL_THE_CARD_TRAINS = """
import cupy, _thread
synchronize = cupy.Event.synchronize
cupy.Event.synchronize = lambda self: (synchronize(self), _thread.interrupt_main())
warnings.filterwarnings("ignore", "Interrupted")
vn.train(endless, X, y)
print(bool(cupy.machine.launches))
"""


@pytest.mark.slow
def test_a_long_call_with_default_arguments_comes_to_use_an_untested_card(tmp_path):
    found = run_python(PRELUDE + UNTIL_THE_CARD_TRAINS, **cards.in_every_process("", tmp_path))
    assert found.stdout.split()[-1] == "True"
    assert kept(tmp_path) == [True, True]  # so long a call gets a kernel for its shape too


SHORTER_THAN_THE_TEST = """
from vmapnets._engines.cuda import engine
import cupy
engine.START_SECONDS, cupy.PROPERTIES["multiProcessorCount"] = 0, 400
train(vn.grid(hidden=(32, 32), epochs=30, patience=None, seed=range(40)), X, y, device="auto")
"""


@pytest.mark.slow
def test_a_script_that_ends_before_the_test_still_leaves_a_verdict(tmp_path):
    slowly = "import sys, time; time.sleep(10 * ('short' in sys.orig_argv))"
    found = run_python(PRELUDE + SHORTER_THAN_THE_TEST, **cards.in_every_process(slowly, tmp_path))
    assert "vmapnets is still testing the GPU" in found.stderr and kept(tmp_path) == [True]


@pytest.mark.posix
def test_a_fork_inherits_no_lock_that_a_preparation_holds():
    code = """
import os, threading, time
from vmapnets._engines import startup
(lock := threading.Lock()).acquire()
startup.begin("key", "", lambda: (time.sleep(0.3), lock.release()))
if not os.fork():
    os._exit(lock.locked())
print(os.wait()[1])
"""
    assert run_python(code).stdout == "0\n"


HANGING = "import cupy, time; cupy.Event.synchronize = lambda self: time.sleep(1000)"


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_ctrl_c_during_the_test_returns_the_study_and_leaves_no_process(tmp_path, device):
    code = f"""{PRELUDE}
warnings.filterwarnings("ignore", "Interrupted")
print(*set(train(endless, X, y, device={device!r}).table()["status"]))
"""
    with psutil.Popen(
        [sys.executable, "-c", code],
        env=os.environ | cards.in_every_process(HANGING, tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as parent:
        while not (testing := [c for c in parent.children() if "short" in c.cmdline()]):
            assert parent.poll() is None
            time.sleep(0.05)
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        assert parent.communicate()[0] == "interrupted\n"
    assert parent.returncode == 0 and not testing[0].is_running() and not kept(tmp_path)


NO_PROCESS = """
train(few, X, y)  # whatever Numba starts as it is imported is not ours
started = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and started.append(1))
from vmapnets._run.planning import idle_gpu
idle_gpu.add(1000)
mlps = vn.grid(hidden=(32, 32), epochs=100, patience=None, seed=range(100))
train(mlps, X, y, device=sys.argv[1])
print(len(started), "cupy" in sys.modules, "jax" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("device", "count"), [("cpu", "1"), ("auto", "0")])
def test_the_cpu_and_a_machine_with_no_card_start_no_process(tmp_path, device, count):
    environment = cards.in_every_process("", tmp_path) | {"EMULATED_CARDS": count}
    assert run_python(PRELUDE + NO_PROCESS, device, **environment).stdout == "0 False False\n"
