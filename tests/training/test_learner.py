"""A learner, against NumPy by hand, a plain Optax loop, `train`, and each member's `net(x)`."""

import copy
import gc
import pickle
import signal
import threading
import tracemalloc
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests import encoded, networks, oracle
from tests.engines.test_contract import EVERY_LOSS, problem, variations
from tests.support import classification, flat, heard, jax_programs, regression, run_python, train
from vmapnets import _learner
from vmapnets._engines.cuda.card import Buffer
from vmapnets._engines.fused import workspace

X, Y = regression()
MLPS = vn.grid(hidden=[(5,), (3, 4)], lr=0.02, dropout=0.1, epochs=0, seed=range(2))


def weights(learner):
    return np.concatenate([flat(net) for net in learner.study()])


def assert_predicts_as_its_nets(learner, x, tolerance=2e-5):
    nets, found = list(learner.study()), learner(x)
    own = x if np.ndim(x) == 3 else [x] * len(nets)
    expected = np.array([net(rows) for net, rows in zip(nets, own, strict=True)])
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=str)
def test_steps_agree_with_numpy_by_hand(engine, loss):
    """Schedules, batch sizes and resamples are of epochs, so a step ignores them."""
    x, y, weight = problem(loss)
    optimizer = ["adamw", "sgd", "adam"][EVERY_LOSS.index(loss) % 3]
    mlps = variations(loss=loss, activation="tanh", optimizer=optimizer)
    mlps = [replace(mlp, epochs=0) for mlp in mlps]
    with heard():
        study = train(mlps, x, y, validation=None, engine=engine)
    learner, rng, count = study.learner(), np.random.default_rng(0), len(mlps)
    assert engine in repr(learner)
    scaled_x, scaled_y = (x - x.mean(0)) / x.std(0), y
    if "entropy" not in str(loss):
        centre = np.nanmean(y, axis=0)
        scaled_y = y / centre if loss == "poisson" else (y - centre) / np.nanstd(y, axis=0)
    starts = []
    for net in study:
        params = [part.astype(float) for layer in net.params for part in layer]
        starts.append(oracle.Start(params, [0 * p for p in params], [0 * p for p in params]))
    # Each case has the rows of a step, and whether members have their own X, y and weights.
    for size, owns in [(12, "---"), (9, "XYW"), (150, "--W"), (11, "X--"), (12, "-Y-")]:
        shared, own = rng.integers(len(x), size=size), rng.integers(len(x), size=(count, size))
        of_x, of_y, of_weight = (shared if mark == "-" else own for mark in owns)
        weighs = size != 12
        losses = learner.step(x[of_x], y[of_y], weight[of_weight] if weighs else None)
        for i, mlp in enumerate(mlps):
            a, b, c = (rows if rows.ndim == 1 else rows[i] for rows in (of_x, of_y, of_weight))
            plain = {"batch_size": None, "schedule": "constant", "warmup": 0, "bootstrap": False}
            after = oracle.train_on(
                replace(mlp, epochs=1, **plain),
                starts[i],
                scaled_x[a][:, mlp.inputs or slice(None)],
                scaled_y[b],
                loss,
                weight[c] if weighs else np.ones(size),
                np.zeros(size, bool),
            )
            starts[i] = after.end
            np.testing.assert_allclose(losses[i], after.train_loss[0], rtol=1e-4)
    expected = np.concatenate([part.ravel() for start in starts for part in start.params])
    np.testing.assert_allclose(weights(learner), expected, rtol=1e-4, atol=1e-4)
    for rows in (x[:11], x[own], x[0]):
        assert_predicts_as_its_nets(learner, rows)


def test_steps_agree_with_a_plain_optax_loop():
    study = train(vn.grid(hidden=7, lr=0.03, epochs=0, seed=range(9)), X, Y, validation=None)
    learner, optimizer, rng = study.learner(), optax.adam(0.03), np.random.default_rng(0)

    def one(params, state, x, y, weight):
        def loss(params):
            (W, b), (V, c) = params
            error = (jax.nn.relu(x @ W + b) @ V + c)[:, 0] - jnp.nan_to_num(y)
            return jnp.average(error**2, weights=weight * ~jnp.isnan(y))

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    step, params = jax.jit(jax.vmap(one)), study.params
    state = jax.vmap(optimizer.init)(params)
    for size in (8, 21, 8, 21):
        rows, weight = rng.integers(len(X), size=(9, size)), rng.poisson(2.0, (9, size)) * 1e6
        x, y = X[rows], np.where(rng.random(rows.shape) < 0.2, np.nan, Y[rows])
        scaled = (x - X.mean(0)) / X.std(0), (y - Y.mean()) / Y.std()
        params, state, losses = step(params, state, *scaled, weight)
        np.testing.assert_allclose(learner.step(x, y, weight), losses, rtol=1e-4)
    for found, expected in zip(
        *map(jax.tree.leaves, (learner.study().params, params)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def assert_steps_are_epochs(mlps, x, y, targets=None, tolerance=2e-5, **arguments):
    """On all the training rows, a step is an epoch of one batch, down to its dropout."""
    mlps = [replace(mlp, batch_size=None, epochs=0) for mlp in mlps]
    learner = train(mlps, x, y, validation=None, **arguments).learner()
    whole = train([replace(mlp, epochs=3) for mlp in mlps], x, y, validation=None, **arguments)
    targets, weight = y if targets is None else targets, arguments.get("sample_weight")
    losses = [learner.step(x, targets, weight) for _ in range(3)]
    np.testing.assert_allclose(np.transpose(losses), whole.history["train_loss"], rtol=tolerance)
    np.testing.assert_allclose(
        weights(learner), np.concatenate(list(map(flat, whole))), atol=tolerance
    )
    assert_predicts_as_its_nets(learner, learner.encode(x))


@pytest.mark.always_quick
def test_steps_on_all_rows_are_the_epochs_of_train(engine):
    assert_steps_are_epochs(MLPS[:2], X, Y, engine=engine)


def test_mixed_losses_targets_and_encodings_share_a_learner(engine):
    frame, y = encoded.table()
    y[::7, 1], kinds = np.nan, encoded.every_encoding(hidden=4, optimizer="sgd", lr=0.05)[::2]
    mlps = [
        replace(m, loss=loss) for m, loss in zip(kinds, ["mse", "gaussian", "mae"], strict=True)
    ]
    arguments = {"per_target": True, "sample_weight": np.arange(90) % 4 + 0.5, "engine": engine}
    with heard():
        assert_steps_are_epochs(mlps, frame, y + 1e6, **arguments)


def test_custom_networks_losses_and_optimizers_step_beside_mlps():
    def quartic(outputs, targets):
        return ((outputs - targets) ** 4).sum()

    mlps = [MLPS[0], vn.MLP(network=networks.RESIDUAL), replace(MLPS[1], optimizer=optax.rmsprop)]
    mlps += [replace(MLPS[2], loss=quartic)]
    x, y = regression(24, 4, 2)
    assert_steps_are_epochs(mlps, x, y, sample_weight=np.arange(1.0, 25), tolerance=1e-4)


def test_classes_are_positions_and_come_out_as_probabilities():
    x, labels = classification()
    assert_steps_are_epochs(MLPS, x, labels, np.unique(labels, return_inverse=True)[1])


@pytest.mark.parametrize("names", [["no", "maybe", "yes"], ["2", "0", "1"]])
@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda y: np.array(y, object),
        lambda y: np.array([y] * len(MLPS)),
        lambda y: pd.Series(pd.Categorical(y, list(dict.fromkeys(y)))),
        lambda y: pd.DataFrame({"y": y}),
    ],
)
def test_text_in_y_is_refused_with_a_remedy_that_works(names, form):
    study = train(MLPS, X, pd.Categorical(names * 40), task="classification")
    with pytest.raises(TypeError, match=r"has text.* pandas\.Index\(study.classes\).get_indexer"):
        study.learner().step(X[:3], form(names))
    positions = pd.Index(study.classes).get_indexer(names)
    assert study.classes[positions].tolist() == names
    assert np.isfinite(study.learner().step(X[:3], positions)).all()


@pytest.mark.parametrize(
    ("classes", "steps", "warnings"),
    [
        ([1, 2, 3], [[1, 2], [2, 2]], 1),
        ([1, 2, 3], [[np.nan, np.nan], [1, 1]], 1),
        ([0, 2, 3], [[0, 0], [0, 2]], 1),
        ([1, 2, 3], [[0, 2], [1, 2]], 0),  # The 0 is no label.
        ([0, 1, 2], [[1, 2]], 0),
        ([-1, 1], [[1, 1]], 0),  # Both readings agree.
    ],
)
def test_positions_that_could_be_labels_get_one_warning(classes, steps, warnings):
    learner = train(MLPS, X, np.resize(classes, len(X)), task="classification").learner()
    with heard() as texts:
        for y in steps:
            learner.step(X[:2], y)
    assert ["get_indexer(y)" in text for text in texts] == [True] * warnings


def test_members_of_keys_keep_their_own_scaling(engine):
    Xs = np.stack([X[:30] * scale + shift for scale, shift in [(1, 0), (1e-3, 1e6), (1e5, -7)]])
    ys = np.stack([Y[:30], Y[30:60] * 100, Y[60:90] - 1e7])
    arguments = {"per": vn.EACH, "validation": None, "engine": engine}
    learner = train(replace(MLPS[0], batch_size=None), Xs, ys, **arguments).learner()
    whole = train(replace(MLPS[0], batch_size=None, epochs=2), Xs, ys, **arguments)
    losses = [learner.step(Xs, ys) for _ in range(2)]
    np.testing.assert_allclose(np.transpose(losses), whole.history["train_loss"], rtol=1e-4)
    error = learner(Xs) - whole.predict(Xs, vn.EACH)[0]
    assert (abs(error) < 1e-4 * ys.std(axis=1, keepdims=True)).all()


def test_any_number_is_safe_where_a_level_belongs(engine):
    """Kernels index by a level. Whatever is none counts as a new one, as it does in `net(x)`."""
    frame, y = encoded.table(levels=70)
    mlps = encoded.every_encoding(hidden=4, epochs=1)[:2]
    learner = train(mlps, frame, y, engine=engine).learner()
    x = learner.encode(frame)[:12]
    x[:, 1] = x[:, 3] = [-1, -1e9, 0.5, 2.5, 70, 71, 1e9, 1e300, np.inf, -np.inf, np.nan, 2**31]
    given = x.copy()
    assert np.isfinite(learner.step(x, y[:12])).all()
    with np.errstate(all="ignore"):
        assert_predicts_as_its_nets(learner, x)
    np.testing.assert_array_equal(x, given)


@pytest.mark.parametrize("trained", [0, 3])
def test_a_saved_study_goes_on_to_the_same_result(engine, trained, tmp_path):
    study = train([replace(mlp, epochs=trained) for mlp in MLPS], X, Y, engine=engine)
    before, learner = study.predict(X), study.learner()
    np.testing.assert_allclose(learner(X[:8]), before[:, :8], atol=1e-5)
    pd.testing.assert_frame_equal(learner.study().table(), study.table())
    learner.step(X[:8], Y[:8])
    learner.step(X[:8], np.full(8, np.nan))
    halfway = learner.study()
    halfway.save(tmp_path / "study.npz")
    others = [pickle.loads(pickle.dumps(learner)), copy.copy(learner)]
    if engine == "fused":  # A file does not name its engine.
        others.append(vn.load(tmp_path / "study.npz").learner("cpu"))
    at_halfway = halfway.predict(X)
    for each in (learner, *others):
        each.step(X[8:16], Y[8:16])
    for other in others:
        np.testing.assert_array_equal(weights(other), weights(learner))
    np.testing.assert_array_equal(study.predict(X), before)
    np.testing.assert_array_equal(halfway.predict(X), at_halfway)
    np.testing.assert_array_equal(vn.load(tmp_path / "study.npz").predict(X), at_halfway)


def test_its_study_has_no_old_scores_and_serves_as_any_other():
    study = train([replace(mlp, epochs=30, patience=1, lr=0.1) for mlp in MLPS], X, Y)
    learner = study.learner()
    np.testing.assert_allclose(learner(X), study.predict(X), atol=1e-5)  # the best epoch's weights
    learner.step(X, Y)
    after = learner.study()
    table = after.table()
    assert table["epochs_run"].equals(study.table()["epochs_run"])
    assert set(table["status"]) == {"finished"} and table.filter(like="val_").isna().all(axis=None)
    np.testing.assert_allclose(after.ensemble().predict(X), learner(X).mean(axis=0), atol=1e-5)
    assert after.evaluate(X, Y)["rmse"].notna().all()
    assert after.train_more(X, Y, epochs=1, lr=1e-4).table()["val_rmse"].notna().all()
    assert len(vn.concat([study, after]).summary()) == 2 * len(study.summary())


def test_a_member_that_diverges_steps_no_more_and_spares_the_others(engine):
    mlps = [replace(MLPS[0], optimizer="sgd", lr=lr) for lr in (0.01, 1e30, 0.02)]
    learner, sound = (train(own, X, Y, engine=engine).learner() for own in (mlps, mlps[::2]))
    for _ in range(4):
        losses = learner.step(X[:8], Y[:8])
        np.testing.assert_allclose(losses[::2], sound.step(X[:8], Y[:8]), rtol=1e-5)
    assert np.isnan(losses[1]) and np.isnan(learner(X[:8])[1]).all()
    after = learner.study()
    assert after.table()["status"].tolist() == ["finished", "diverged", "finished"]
    again = after.learner()
    assert np.isnan(again.step(X[:8], Y[:8])).tolist() == [False, True, False]
    assert np.isnan(again(X[0])).tolist() == [False, True, False]
    assert np.isnan(after[[1]].learner().step(X, Y)).all()


def test_a_member_without_a_target_does_not_step():
    learner = train(MLPS, X, Y).learner()
    before, y = learner(X), np.tile(Y[:5], (4, 1))
    y[1], weight = np.nan, np.ones((4, 5)) * [[1], [1], [0], [1]]
    assert np.isnan(learner.step(X[:5], y, weight)).tolist() == [False, True, True, False]
    assert np.isnan(learner.step(X[:0], Y[:0])).all() and learner(X[:0]).shape == (4, 0)
    assert (learner(X) == before).all(axis=1).tolist() == [False, True, True, False]


def test_rows_in_any_form_give_the_same_step():
    frame, whole = pd.DataFrame(X.round(), columns=list("abcd")), X.round()[:6]
    y, study = Y.round()[:6], train(MLPS, frame, Y)

    def after(*arguments):
        learner = study.learner()
        return np.r_[learner.step(*arguments), weights(learner)]

    unaligned = np.zeros(whole.nbytes + 1, np.uint8)[1:].view(float).reshape(whole.shape)
    unaligned[:], expected = whole, after(whole, y)
    forms = whole.tolist(), np.asfortranarray(whole), whole.astype(">f8"), whole.astype("f2")
    forms += whole.astype(int), whole.astype("f4"), frame[:6][list("dcba")], unaligned
    for x in (*forms, np.broadcast_to(whole, (4, 6, 4)), np.repeat(whole, 2, 0)[::2]):
        np.testing.assert_array_equal(after(x, y), expected)
    for targets in (y[:, None], pd.Series(y), y.astype(int), np.tile(y, (4, 1)), y.astype(object)):
        np.testing.assert_array_equal(after(whole, targets), expected)
    np.testing.assert_array_equal(after(whole, y, [3] * 6), expected)
    np.testing.assert_array_equal(after(whole[0], y[0], 2), after(whole[:1], y[:1]))
    masked = np.ma.array(y, mask=np.arange(6) == 5)
    np.testing.assert_allclose(after(whole, masked), after(whole[:5], y[:5]), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": X[:5, :3]}, ValueError, r"X must have the shape \(rows, 4\), or \(4, rows, 4\)"),
        ({"X": np.zeros((3, 5, 4))}, ValueError, r"each member its own; got \(3, 5, 4\)"),
        ({"X": 1.0}, ValueError, "X must have the shape"),
        ({"X": [["a"] * 4] * 5}, TypeError, r"learner.encode\(X\)"),
        ({"X": X[:5] * 1j}, TypeError, "complex"),
        ({"y": [0] * 4}, ValueError, r"y must have the shape \(5,\), or \(4, 5\)"),
        ({"y": ["class 0"] * 5}, TypeError, "positions in study.classes"),
        ({"y": [0, 1, 2, 3, 0]}, ValueError, "positions from 0 to 2 in the classes .* got 3"),
        ({"y": [0, 1, -1, 2, 0]}, ValueError, "got -1"),
        ({"y": [0, 1, 0.5, 2, 0]}, ValueError, "got 0.5"),
        ({"sample_weight": [1, 1]}, ValueError, r"sample_weight must have the shape \(5,\)"),
        ({"sample_weight": [1, 1, 1, -2, 1]}, ValueError, "not negative; got -2"),
        ({"sample_weight": [1, 1, 1, np.nan, 1]}, ValueError, "must be finite"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(change, error, message):
    study, right = train(MLPS, *classification()), {"X": X[:5], "y": [0, 1, 2, np.nan, 0]}
    learner = study.learner()
    with pytest.raises(error, match=message):
        learner.step(**right | change)
    np.testing.assert_array_equal(learner.step(**right), study.learner().step(**right))


def test_frames_are_matched_by_name_and_by_index():
    frame = pd.DataFrame(
        {"a": X[:, 0], "code": pd.Categorical([7, 1, 2] * 40), "text": ["p", "q"] * 60}
    )
    study = train([replace(mlp, loss="poisson") for mlp in MLPS], frame, Y.round())
    learner, row = study.learner(), frame[["text", "code", "a"]].iloc[3]
    np.testing.assert_allclose(learner(row), study.predict(frame)[:, 3], rtol=1e-5)
    np.testing.assert_array_equal(learner.encode(row), learner.encode(frame)[3])
    np.testing.assert_array_equal(learner.step(row, 2), study.learner().step(frame[3:4], 2))
    with pytest.raises(ValueError, match="different pandas indexes"):
        learner.step(frame, pd.Series(Y).sort_values())
    with pytest.raises(ValueError, match="y must be at least 0 for these members' loss; got -9"):
        learner.step(frame[:3], [np.nan, -9, 1])


def test_a_study_of_steps_alone_says_why_it_cannot_rank_or_refit():
    (learner := train(MLPS, X, Y).learner()).step(X, Y)
    with pytest.raises(ValueError, match="a learner's steps leave no scores"):
        learner.study().best()
    scored = learner.study().train_more(X, Y, epochs=0, lr=0.001)
    np.testing.assert_array_equal(scored.learner()(X), learner(X))
    with pytest.raises(ValueError, match="steps are not epochs"):
        scored.refit(X, Y)


AFTER_THE_MAIN_THREAD = """
import os, threading, warnings
from tests.training.test_learner import *
workspace._WORK_FOR_A_THREAD = 1
def steps(learner):
    return sum(learner.step(X, Y).sum() for _ in range(3))
def late():
    threading.main_thread().join()
    print(steps(train(MLPS, X, Y, threads=2).learner()))
learner = train(MLPS, X, Y, threads=2).learner()
learner(X)
if child := os.fork():
    os.waitpid(child, 0)
else:
    print(steps(learner), flush=True)
    os._exit(0)
threading.Thread(target=late).start()
"""


@pytest.mark.slow
@pytest.mark.posix
def test_threads_serve_in_a_forked_process_and_after_the_main_thread():
    first, second = run_python(AFTER_THE_MAIN_THREAD).stdout.split()
    assert first == second


def test_what_cannot_be_opened_is_explained(monkeypatch):
    with pytest.raises(ValueError, match="A learner needs the optimizer state.*keep='all'"):
        train(MLPS, X, Y, keep="weights").learner()
    with pytest.raises(ValueError, match="at least one member"):
        train(MLPS, X, Y)[:0].learner()
    with pytest.raises(MemoryError, match="all its members at once"):
        train(vn.grid(hidden=99, epochs=0, seed=range(99)), X, Y, memory="300kB").learner()
    with heard() as texts:
        train(MLPS, X * [1, 0, 1, 1], 0 * Y).learner()
    assert "ignores columns that were constant in training: " in texts[-2]
    assert "cannot learn targets that were constant" in texts[-1]
    train(MLPS, X * [1, 0, 1, 1], 0 * Y, standardize=False, task="regression").learner()
    monkeypatch.setattr(_learner, "MOST_STEPS", 1)
    (learner := train(MLPS, X, Y).learner()).step(X, Y)
    with pytest.raises(OverflowError, match="with_params"):
        learner.step(X, Y)


@settings(max_examples=60)
@given(st.data())
def test_any_shapes_and_values_give_a_result_or_a_clear_error(data):
    frame, y = encoded.table(levels=70)
    learner = train(encoded.every_encoding(hidden=3, epochs=0), frame, y[:, 0] > 0).learner()
    values = np.array([0, 1, 1, 0, np.nan, 2, -1, 1e30, np.inf])[: data.draw(st.integers(2, 9))]
    rng, rows = np.random.default_rng(data.draw(st.integers(0, 99))), data.draw(st.integers(0, 70))
    shapes = st.sampled_from([(rows,), (rows,), (6, rows), (), (6,), (rows, 1), (2, rows)])
    x = rng.choice(values, (*data.draw(shapes), 6))
    try:
        assert len(learner(x)) == 6
        targets, weight = (rng.choice(values[:5], data.draw(shapes)) for _ in range(2))
        assert learner.step(x, targets, data.draw(st.sampled_from([None, weight]))).shape == (6,)
    except ValueError as error:
        assert " must " in str(error)
    assert len(learner.study()) == 6


def test_memory_does_not_grow_with_the_steps(engine):
    learner = train(MLPS[:2], X, Y, engine=engine).learner()

    def used_after(steps):
        for step in range(steps):
            learner.step(X[step % 3 :].copy(), Y[step % 3 :].copy())
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    used_after(6)
    tracemalloc.start()
    try:
        before = used_after(20)
        assert used_after(100) - before < 15 * X.nbytes  # Python's own caches take some.
    finally:
        tracemalloc.stop()
    assert learner.study().history["train_loss"].size == 0


@pytest.mark.parametrize("shapes", ["never", "always"])
def test_on_a_card_only_rows_and_results_travel(cuda, shapes, monkeypatch):
    monkeypatch.setenv("VMAPNETS_CUDA_SHAPES", shapes)
    mlps, moved = vn.grid(hidden=(60, 60), epochs=0, batch_size=8, seed=range(2)), []
    study = train(mlps, X, Y, engine="cuda", device="gpu")
    learner, on_cpu = study.learner(), study.learner("cpu")
    assert "cuda on gpu:0" in repr(learner) and "fused on cpu" in repr(on_cpu)
    for name, copying in {"read": Buffer.read, "write": Buffer.write}.items():

        def noting(self, array, copying=copying):
            moved.append(array.nbytes)
            return copying(self, array)

        monkeypatch.setattr(Buffer, name, noting)
    np.testing.assert_allclose(learner.step(X[:20], Y[:20]), on_cpu.step(X[:20], Y[:20]), 1e-4)
    np.testing.assert_allclose(learner(X[:8]), on_cpu(X[:8]), atol=1e-4)
    assert 0 < sum(moved) < flat(study[0]).nbytes / 2


def test_an_idle_card_is_used_only_if_it_is_asked_for(machine):
    study = train(MLPS, X, Y, device="auto")
    assert "fused on cpu" in repr(study.learner()) and not machine.launches


def test_rows_of_a_like_number_share_a_program():
    learner = train(vn.MLP(network=networks.RESIDUAL, epochs=0), X, Y).learner()
    learner.step(X[:32], Y[:32])
    with jax_programs() as programs:
        for rows in range(25, 33):
            learner.step(X[:rows], Y[:rows])
    assert not programs


def test_threads_change_no_bit_and_ctrl_c_leaves_no_member_behind(monkeypatch):
    mlps = vn.grid(hidden=[(3,), (40,)], dropout=0.1, epochs=0, seed=range(19))
    monkeypatch.setattr(workspace, "_WORK_FOR_A_THREAD", 1)
    one, three = (train(mlps, X, Y, threads=threads).learner() for threads in (1, 3))
    call, is_first = workspace.Workspace.call, iter([True])

    def interrupted(self, *arguments):
        if threading.current_thread() is threading.main_thread() and next(is_first, False):
            signal.raise_signal(signal.SIGINT)
        call(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workspace.Workspace, "call", interrupted)
        three.step(X, Y)
    one.step(X, Y)
    np.testing.assert_array_equal(three.step(X, Y), one.step(X, Y))
    np.testing.assert_array_equal(three(X), one(X))
