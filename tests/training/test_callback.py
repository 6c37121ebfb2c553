"""A callback, against calls that end where it looks."""

import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, flat, heard, regression, stored, train
from vmapnets._run.job_run import JobRun
from vmapnets._scoring.jobs import JobScorer

X, Y = regression()
MLPS = vn.grid(hidden=4, lr=[0.001, 0.01, 0.03, 0.1], dropout=0.1, epochs=9, patience=None)


def epochs(study):
    return study.table()["epochs_run"].tolist()


def test_watching_changes_no_weight_and_shows_each_epoch_as_a_call_that_ends_there(engine):
    seen, tolerance = [], 1e-5 if engine == "stacked" else 0
    watched = train(MLPS, X, Y, callback=seen.append, every=3, engine=engine)
    assert list(map(epochs, seen)) == [[3] * 4, [6] * 4, [9] * 4]
    assert_same_members(watched, train(MLPS, X, Y, engine=engine), tolerance)
    shorter = train([replace(mlp, epochs=6) for mlp in MLPS], X, Y, engine=engine)
    assert set(seen[1].table()["status"]) == {"running"}
    np.testing.assert_allclose(seen[1].predict(X), shorter.predict(X), atol=tolerance)
    columns = ["config", "failures", "val_rmse"]
    pd.testing.assert_frame_equal(seen[1].summary()[columns], shorter.summary()[columns])


@pytest.fixture
def counts(monkeypatch):
    """How many jobs have been opened, and how many members have been scored."""
    found, start, score = Counter(), JobRun.__init__, JobScorer.score

    def starting(self, *arguments):
        found["jobs"] += 1
        start(self, *arguments)

    def scoring(self, trainer, members):
        found["scored"] += len(members)
        return score(self, trainer, members)

    monkeypatch.setattr(JobRun, "__init__", starting)
    monkeypatch.setattr(JobScorer, "score", scoring)
    return found


def test_jobs_stay_open_and_members_are_scored_only_where_a_score_is_read(engine, counts):
    seen = {}

    def watch(study):
        epoch = int(np.isfinite(study.history["train_loss"][0]).sum())
        seen[epoch] = study[0].predict(X), study.params, study.scores() if epoch == 4 else None

    watched = train(MLPS, X, Y, callback=watch, engine=engine, threads=1)
    assert counts == {"jobs": 1, "scored": 3 * len(MLPS)}  # at 4, in case at 5, and at the end
    assert_same_members(watched, train(MLPS, X, Y, engine=engine), 1e-5)
    shorter = train([replace(mlp, epochs=4) for mlp in MLPS], X, Y, engine=engine)
    np.testing.assert_allclose(seen[4][0], shorter[0].predict(X), atol=1e-5)
    np.testing.assert_allclose(seen[4][2], shorter.scores(), rtol=1e-5)


@pytest.mark.parametrize("leaves_with", [None, KeyboardInterrupt, ZeroDivisionError])
def test_a_study_that_is_kept_unread_has_the_scores_of_its_own_epoch(leaves_with):
    kept, x = [], X.copy()

    def watch(study):
        if np.isfinite(study.history["train_loss"][0]).sum() == 4:
            kept.append(study)
            if leaves_with:
                raise leaves_with

    with heard(), suppress(ZeroDivisionError):
        kept.append(train(MLPS, x, Y, callback=watch))
    x[:], shorter = 0, train([replace(mlp, epochs=4) for mlp in MLPS], X, Y)
    for study in kept if leaves_with else kept[:1]:
        np.testing.assert_array_equal(study.scores(), shorter.scores())
    greedy = [study.ensemble(greedy=True).predict(X) for study in (kept[0], shorter)]
    np.testing.assert_array_equal(*greedy)


def test_members_that_are_stopped_unread_get_their_scores():
    study = train(MLPS, X, Y, callback=lambda study: np.arange(4) == 1, every=3)
    alone = train(replace(MLPS[1], epochs=3), X, Y)
    assert study.scores()[1] == pytest.approx(alone.scores()[0])


@pytest.mark.parametrize("memory", [None, "300kB"])
def test_open_jobs_give_way_as_members_end_and_histories_fill(memory, monkeypatch):
    monkeypatch.setattr("vmapnets._run.job_run._HISTORY_VALUES", 1)
    mlps = vn.grid(
        hidden=[(3,), (30,)], lr=[0.003, 0.1], patience=[2, None], epochs=70, seed=range(8)
    )
    arguments = {"per": np.arange(120) < 10, "memory": memory}  # One key has no validation rows.
    with heard():
        watched = train(mlps, X, Y, callback=lambda study: None, every=3, **arguments)
        plain = train(mlps, X, Y, **arguments)
    assert_same_members(watched, plain)
    pd.testing.assert_frame_equal(watched.table(), plain.table())


def test_members_of_other_lengths_schedules_and_keys_are_watched_alike():
    mlps = [replace(MLPS[1], epochs=e, schedule="cosine", warmup=0.2) for e in (0, 5, 11)]
    per, seen = np.arange(120) < 10, []  # the small key has no validation rows
    assert_same_members(
        train(mlps, X, Y, per=per, callback=seen.append, every=4), train(mlps, X, Y, per=per)
    )
    assert list(map(epochs, seen)) == [[0, 0, 4, 4, 4, 4], [0, 0, 5, 5, 8, 8]]


def test_a_running_member_ranks_with_those_that_have_ended():
    seen = []
    train([replace(MLPS[0], epochs=1), MLPS[3]], X, Y, callback=seen.append, every=5)
    assert seen[0].top(1) == [MLPS[3]] and len(seen[0].ensemble()) == 2


def test_calls_end_with_the_last_member():
    seen = []
    study = train(replace(MLPS[3], epochs=2**31 - 1, patience=2), X, Y, callback=seen.append)
    assert [epochs(each)[0] for each in seen] == list(range(1, epochs(study)[0] + 1))


def stop_the_worst(study):
    table = study.table().sort_values("val_rmse")  # a mask goes by its index
    running = table["val_rmse"].where(table["status"] == "running")
    return running == running.max()


def test_a_mask_stops_members_where_they_are():
    study = train(MLPS, X, Y, callback=stop_the_worst, every=3)
    assert study.table()["status"].tolist() == ["pruned"] * 2 + ["finished"] * 2
    for net, mlp, end in zip(study, MLPS, [3, 6, 9, 9], strict=True):
        alone = train(replace(mlp, epochs=end), X, Y)[0]  # which may round otherwise
        np.testing.assert_allclose(flat(net), flat(alone), atol=1e-6)


def test_it_sees_what_halving_has_pruned_and_changes_none_of_it():
    seen, arguments = [], {"prune": vn.Halving(2, 2), "cv": 2}
    study = train(MLPS, X, Y, callback=seen.append, every=2, **arguments)
    assert_same_members(study, train(MLPS, X, Y, **arguments))
    assert [(each.table()["status"] == "pruned").sum() for each in seen] == [4, 6, 6, 6]


@pytest.mark.parametrize("failing", [3, 6, 9])
@pytest.mark.parametrize("keep", ["all", "scores"])
def test_an_exception_comes_after_the_checkpoint_and_the_call_goes_on(failing, keep, tmp_path):
    calls, arguments = [], {"every": 3, "prune": vn.Halving(6, 1.5), "keep": keep}

    def watch(study):
        calls.append(max(epochs(study)))
        assert np.isfinite(study.predict(X)).all()  # whatever is kept in the end
        if calls == list(range(3, failing + 1, 3)):
            raise StopIteration("enough")
        return stop_the_worst(study)

    with pytest.raises(StopIteration, match="enough"):
        train(MLPS, X, Y, callback=watch, checkpoint=tmp_path / "run", **arguments)
    assert max(epochs(vn.load(tmp_path / "run"))) == failing
    for _ in range(2):
        resumed = train(MLPS, X, Y, callback=watch, checkpoint=tmp_path / "run", **arguments)
    assert calls == sorted([3, 6, 9, failing])
    unbroken = train(MLPS, X, Y, callback=stop_the_worst, **arguments)
    pd.testing.assert_frame_equal(resumed.table(), unbroken.table())
    assert stored(resumed)["weights.lengths"].any() == (keep == "all")


def test_ctrl_c_in_it_returns_the_study():
    def interrupt(study):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted: 4 of 4"):
        assert epochs(train(MLPS, X, Y, callback=interrupt, every=2)) == [2] * 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"callback": [print]}, TypeError, "must be a function"),
        ({"callback": print, "every": 0}, ValueError, "every must be at least 1"),
        ({"callback": lambda study: True}, TypeError, "each of the 4 members; got True"),
        ({"callback": lambda study: [0, 1, 1, 0]}, TypeError, "True or False"),
        ({"callback": lambda study: [True]}, IndexError, "each of the 4 members"),
        ({"callback": lambda study: study.summary()["gap"] > 0}, IndexError, "rows of summary"),
    ],
)
def test_mistakes_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        train(MLPS, X, Y, **arguments)


def test_ctrl_c_does_not_wait_long_for_the_scores_of_a_pause(monkeypatch):
    release = threading.Event()

    def interrupt(study):
        monkeypatch.setattr(JobScorer, "score", lambda *_: release.wait(60) / 0)
        raise KeyboardInterrupt

    monkeypatch.setattr("vmapnets._run.local.GRACE_SECONDS", 0.01)
    with pytest.warns(UserWarning, match="Interrupted: 4 of 4"):
        study = train(MLPS, X, Y, callback=interrupt, every=2)
    release.set()
    assert epochs(study) == [2] * 4 and np.isfinite(study.predict(X)).all()


@pytest.mark.parametrize(("rows", "is_in_a_thread"), [(20, False), (200_000, True)])
def test_only_a_brief_job_runs_where_ctrl_c_cannot_reach_it(rows, is_in_a_thread, monkeypatch):
    train(MLPS, X, Y)  # This loads the kernel.
    threads, run = set(), JobRun.run
    monkeypatch.setattr(
        JobRun, "run", lambda *a: threads.add(threading.current_thread()) or run(*a)
    )
    train(MLPS, X, Y, validation=regression(rows))
    assert (threading.main_thread() not in threads) == is_in_a_thread
