import io
import re
import sys
import time
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest

import vmapnets as vn
from notebooks.run import execute
from tests.support import regression, train
from vmapnets._run import progress

NOTICE = "compiling the CPU kernel, once for this machine"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def frames(text):
    return [frame.strip() for frame in re.split(r"[\r\n]", text) if frame.strip()]


@pytest.fixture
def run_state():
    return SimpleNamespace(seconds_left=np.ones(4), notices=[])


def test_a_run_ends_on_a_full_bar(capsys):
    study = train(vn.grid(hidden=(4,), epochs=3, seed=range(6)), *regression(), progress=True)
    out, err = capsys.readouterr()
    assert not out and err.endswith("\n")
    assert re.fullmatch(r"Training 100%\|.+\| \d\d:\d\d( \(.+\))?, 6/6 networks", frames(err)[-1])
    study.train_more(*regression(), epochs=1)
    assert frames(capsys.readouterr().err)[-1].endswith("6/6 networks")


def test_pruned_members_count_as_done(capsys):
    mlps = vn.grid(hidden=(4,), epochs=9, lr=np.geomspace(1e-4, 1e-1, 9))
    train(mlps, *regression(), prune=vn.Halving(min_epochs=1), progress=True)
    assert re.fullmatch(r"Training 100%.* 9/9 networks", frames(capsys.readouterr().err)[-1])


def test_without_progress_nothing_is_written(capsys):
    train(vn.MLP(hidden=(4,), epochs=1), *regression()).train_more(*regression(), epochs=1)
    assert capsys.readouterr() == ("", "")


def test_a_real_compilation_is_announced(capsys):
    def loss_never_compiled_before(outputs, targets):
        return ((outputs - targets) ** 2).mean()

    mlp = vn.MLP(hidden=(), epochs=1, loss=loss_never_compiled_before)
    train(mlp, *regression(rows=16), progress=True)
    *earlier, last = frames(capsys.readouterr().err)
    assert any(frame.startswith("Compiling") for frame in earlier)
    assert last.startswith("Training 100%")


def test_a_notice_is_shown_at_once_and_fits_a_terminal(run_state, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    bar = progress.ProgressBar(run_state)
    run_state.notices.append(NOTICE)
    bar.show()
    line = frames(terminal.getvalue())[-1]
    assert line.startswith("C" + NOTICE[1:]) and len(line) < 80
    run_state.notices.clear()
    bar.show()
    assert re.fullmatch(r"Training +0%.* 0/4 networks", frames(terminal.getvalue())[-1])
    bar.close()


def test_the_time_left_does_not_count_compiling(run_state, monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    bar = progress.ProgressBar(run_state)
    run_state.notices.append(NOTICE)
    bar.show()
    now[0] += 30
    run_state.notices.clear()
    bar.show()
    now[0] += 2
    run_state.seconds_left[0] = 0
    bar.show()
    last = frames(capsys.readouterr().err)[-1]
    assert re.fullmatch(r"Training  25%.*, 00:06 left, 1/4 networks", last)
    bar.close()
    assert frames(capsys.readouterr().err)[-1].endswith(" (00:30 compiling), 1/4 networks")


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_the_clock_runs_during_a_compile(run_state, monkeypatch, stream):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(sys, "stderr", written := stream())
    bar = progress.ProgressBar(run_state)
    run_state.notices.append(NOTICE)
    for now[0] in (0, 2, 4):
        bar.show()
    assert [frame[-9:-4] for frame in frames(written.getvalue())[1:]] == ["00:00", "00:02", "00:04"]
    bar.close()


@pytest.mark.parametrize(("stream", "redraws"), [(Terminal, True), (io.StringIO, False)])
def test_a_terminal_is_redrawn_and_a_log_is_spared(run_state, monkeypatch, stream, redraws):
    monkeypatch.setattr(sys, "stderr", written := stream())
    bar = progress.ProgressBar(run_state)
    run_state.seconds_left[:2] = 0
    time.sleep(0.15)
    bar.show()
    assert ("50%" in written.getvalue()) == redraws
    bar.close()


def test_a_run_cut_short_ends_where_it_stopped(run_state, capsys):
    bar = progress.ProgressBar(run_state)
    run_state.seconds_left[:3] = 0
    run_state.notices.append(NOTICE)
    bar.show()
    bar.close()
    assert re.fullmatch(r"Training  75%.* 3/4 networks", frames(capsys.readouterr().err)[-1])


def test_a_notebook_gets_one_line_of_plain_output():
    code = """
import types, numpy
from vmapnets._run.progress import ProgressBar
run_state = types.SimpleNamespace(seconds_left=numpy.ones(4), notices=[])
bar = ProgressBar(run_state)
run_state.seconds_left[:] = 0
bar.show()
bar.close()
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    execute(notebook)
    (output,) = notebook.cells[0].outputs
    assert output.name == "stdout"
    assert re.fullmatch(r"Training 100%\|█+\| \d\d:\d\d, 4/4 networks\s*", output.text)
