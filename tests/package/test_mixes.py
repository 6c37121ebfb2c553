"""Features keep their promises in any mix. These properties need no oracle.

Every twentieth seed needs JAX. `VMAPNETS_MIXES=3000` runs that many seeds, in place of a few.
"""

import os
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests import mixes
from tests.mixes import FUNCTIONS, WITH_JAX
from tests.support import flat, onnx_session

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = range(int(os.environ.get("VMAPNETS_MIXES", 0))) or [*range(16), *range(19, 100, 20)]


def case(seed):
    with_jax = WITH_JAX[seed // 20 % len(WITH_JAX)] if seed % 20 == 19 else None
    return pytest.param(seed, with_jax, marks=[pytest.mark.slow] * bool(with_jax))


@pytest.mark.parametrize(("seed", "with_jax"), [case(seed) for seed in SEEDS])
def test_a_mix_keeps_every_promise(seed, with_jax, tmp_path):
    mix = mixes.draw(seed, with_jax)
    study = mix.train()
    a_member_equals_itself_alone(mix, study)
    the_table_equals_evaluate(mix, study)
    files_pickles_and_exports_equal_predict(mix, study, tmp_path)
    joined_parts_equal_the_whole(mix, study)
    an_idle_callback_and_a_resumed_run_change_nothing(mix, study, tmp_path)
    held_out_rows_change_no_weight(mix, study)
    training_on_other_rows_keeps_these_promises(mix, study)
    datasets_are_keys(mix, study)
    the_stack_goes_out_and_in(mix, study)
    a_learner_steps_each_member_as_it_would_alone(mix, study, tmp_path)


def assert_close(found, expected, tolerance=2e-3):
    """The default tolerance is for what rounding can grow to in a few dozen steps."""
    size = np.nanmax(np.abs(expected), initial=1)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * min(size, 10))


def outputs(model, X, **per):
    return (model.predict if model.classes is None else model.predict_proba)(X, **per)


def assert_alike(one, other, mix, tolerance=2e-3):
    tables = (each.table().drop(columns=["engine", "device"]) for each in (one, other))
    pd.testing.assert_frame_equal(*tables, rtol=tolerance, atol=tolerance)
    X, _, by_row = mix.new
    assert_close(*(outputs(each, X, per=by_row.get("per")) for each in (one, other)), tolerance)
    for name, losses in one.history.items():
        assert_close(losses, other.history[name], tolerance)


def a_member_equals_itself_alone(mix, study):
    table = study.table()
    member = mix.rng.integers(len(study))
    row, alone = table.iloc[member], mix
    if "key" in table:
        alone = mix.rows(np.flatnonzero(mix.arguments["per"] == row["key"]))
    if "target" in table and not mix.has_classes:
        alone = replace(alone, y=alone.y[[row["target"]]])
    found = alone.train(study[member].mlp, prune=None, per=None, independent=False)
    is_it = np.all([found.table()[n] == row[n] for n in ("target", "fold", "lr") if n in table], 0)
    (place,), epochs = np.flatnonzero(is_it), row["epochs_run"]
    for name, losses in study.history.items():
        assert_close(losses[member, :epochs], found.history[name][place, :epochs])
    if row["status"] != "pruned":
        assert_close(*(outputs(net, mix.new[0]).ravel() for net in (study[member], found[place])))


def the_table_equals_evaluate(mix, study, members=None):
    table = study.table()
    for member in mix.rng.choice(len(study) if members is None else members, 2):
        for part, rows in zip(("val", "test"), study.rows(member)[1:], strict=True):
            if not len(rows) or table["status"][member] == "diverged":
                continue
            own = mix.rows(rows)
            scores = study[[member]].evaluate(own.X, own.y, **own.by_row("per", "sample_weight"))
            shown = table.loc[member, [f"{part}_{name}" for name in scores]].astype(float)
            assert_close(shown, scores.iloc[0], 2e-4)


def files_pickles_and_exports_equal_predict(mix, study, folder):
    X, y, by_row = mix.new
    per = by_row.get("per")
    study.save(folder / "study.npz")
    for copy in (vn.load(folder / "study.npz", FUNCTIONS), pickle.loads(pickle.dumps(study))):
        assert_alike(copy, study, mix, 0)
    pd.testing.assert_frame_equal(copy.summary(), study.summary())
    for table in (study.table(), study.summary()):
        table.to_parquet(folder / "table.parquet")

    is_greedy = "cv" in mix.arguments and mix.rng.random() < 0.5
    model = study.ensemble(greedy=bool(is_greedy)).calibrate(X, y, per)
    model.save(folder / "model.npz")
    for copy in (vn.load(folder / "model.npz", FUNCTIONS), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(outputs(copy, X, per=per), outputs(model, X, per=per))
        if not mix.has_classes:
            low, high = copy.predict_interval(X, 0.8, per)
            np.testing.assert_array_equal([low, high], model.predict_interval(X, 0.8, per))
            known = np.asarray(y)
            assert (
                ((low <= known) & (known <= high)).sum(0) >= 0.8 * np.isfinite(known).sum(0)
            ).all()

    model = model if per is None else model["south"]
    net, expected = model.nets[-1], outputs(model, X)
    complete = ~np.isnan(net.encode(X)).any(axis=1)
    assert_close(net(net.encode(X)[complete]), outputs(net, X)[complete], 1e-4)
    if mix.rng.random() < 0.2:  # It takes a compile.
        assert_close(model.to_jax()(model.encode(X)), expected, 1e-4)
    np.testing.assert_array_equal(model.to_sklearn().predict(X), model.predict(X))
    if net.mlp.network is None and not isinstance(net.mlp.loss, vn.Loss):
        model.to_onnx(folder / "model.onnx", level=None if mix.has_classes else 0.8)
        session = onnx_session(folder / "model.onnx")
        columns = {port.name: as_onnx_input(X, port) for port in session.get_inputs()}
        name = "probabilities" if mix.has_classes else "prediction"
        assert_close(session.run([name], columns)[0], expected, 1e-4)
        if not mix.has_classes:
            assert_close(
                session.run(["low", "high"], columns), model.predict_interval(X, 0.8), 1e-4
            )


def as_onnx_input(X, port):
    column = X if port.name == "X" else X[port.name]
    if port.type == "tensor(double)":
        return np.asarray(column, float)
    return np.array([v.decode() if isinstance(v, bytes) else v for v in column], object)


def joined_parts_equal_the_whole(mix, study):
    table = study.table()
    for name in (name for name in ("key", "target", "fold") if name in table):
        is_first = table[name] == table[name][0]
        assert_alike(vn.concat([study[~is_first], study[is_first]]), study, mix, 0)
    if "prune" in mix.arguments:
        return
    half = len(mix.mlps) // 2
    joined = vn.concat([mix.train(mix.mlps[:half]), mix.train(mix.mlps[half:])])
    assert_alike(joined, study, mix)
    if mix.arguments["keep"] == "all":
        given = mix.by_row("per", "sample_weight")
        more = [each.train_more(mix.X, mix.y, epochs=1, **given) for each in (joined, study)]
        assert_alike(*more, mix)


def an_idle_callback_and_a_resumed_run_change_nothing(mix, study, folder):
    def interrupt(so_far):
        if so_far.table()["epochs_run"].max() == 3:
            raise KeyboardInterrupt

    kept = []
    assert_alike(mix.train(callback=lambda _: None), study, mix)
    assert_alike(mix.train(callback=kept.append), study, mix)
    assert_close(kept[0].history["train_loss"][:, 0], study.history["train_loss"][:, 0])
    assert np.isnan(kept[0].history["train_loss"][:, 1:]).all()
    mix.train(checkpoint=folder / "run.npz", callback=interrupt)
    assert_alike(mix.train(checkpoint=folder / "run.npz"), study, mix)


def held_out_rows_change_no_weight(mix, study):
    member = mix.rng.integers(len(study))
    rows, net = study.rows(member), study[member]
    used = rows.train
    if net.mlp.bootstrap:  # The rows that it never drew are scaled with the others.
        whole = mix.train([replace(mlp, bootstrap=False, epochs=0) for mlp in mix.mlps])
        used = whole.rows(member).train
        assert np.isin(rows.train, used).all()
    if "prune" in mix.arguments or net.mlp.patience is not None:
        used = np.r_[used, rows.validation]
    is_held = ~np.isin(np.arange(len(mix.X)), used)
    X, y = mix.X.copy(), mix.y.copy()
    if hasattr(X, "columns"):
        X.loc[is_held, "amount"] += 5
    else:
        X[is_held, 1] += 5
    if not mix.has_classes:  # Classes decide how rows are split.
        y[is_held] = 3 * y[is_held] + 1
    assert_close(flat(replace(mix, X=X, y=y).train()[member]), flat(net), 1e-5)


def training_on_other_rows_keeps_these_promises(mix, study):
    if "cv" in mix.arguments or mix.arguments["keep"] != "all":
        return
    X, y, by_row = mix.new
    more = study.train_more(X, y, epochs=2, validation=0.25, **by_row)
    status = more.table()["status"]
    if len(members := np.flatnonzero(status.isin(["finished", "early_stopped"]))):
        other = replace(mix, X=X, y=y, arguments=mix.arguments | by_row)
        the_table_equals_evaluate(other, more, members)
        member = mix.rng.choice(members)
        alone = study[[member]].train_more(X, y, epochs=2, validation=0.25, **by_row)
        assert_close(outputs(alone[0], X), outputs(more[member], X))
    if (is_pruned := status == "pruned").any():
        assert_alike(more[is_pruned], study[is_pruned], mix, 0)
    assert_alike(pickle.loads(pickle.dumps(more)), more, mix, 0)


def datasets_are_keys(mix, study):
    if "per" not in mix.arguments:
        return
    by_row = {name: own for name, own in mix.by_row(*mixes.BY_ROW).items() if own is not None}
    Xs, ys = mix.by_key(mix.X), mix.by_key(mix.y)
    each = {name: mix.by_key(own) for name, own in by_row.items()} | {"per": vn.EACH}
    found = replace(mix, X=Xs, y=ys).train(**each)
    assert_alike(found, study, mix)
    own = np.flatnonzero(by_row["per"] == study.table()["key"].iloc[-1])
    for within, among_all in zip(found.rows(-1), study.rows(-1), strict=True):
        np.testing.assert_array_equal(own[within], among_all)
    for model in (study, study.ensemble()):
        of_each, of_all = outputs(model, Xs, per=vn.EACH), outputs(model, Xs["south"], per=vn.ALL)
        flat = outputs(model, Xs["south"], per=["south"] * len(Xs["south"]))
        assert_close(of_each["south"], flat, 1e-4)
        assert_close(of_all.take(1, axis=int(model is study)), flat, 1e-4)
    pooled = study.summary(pool=True)
    assert pooled["gap"].iloc[0] == 0 and len(pooled) == study.table()["config"].nunique()


def the_stack_goes_out_and_in(mix, study):
    X, members = mix.new[0], mix.rng.integers(len(study), size=2)
    if "target" in study.table():
        members[1] = members[0]
    nets = [study[member] for member in members]
    if "diverged" in set(study[members].table()["status"]):
        return
    each = np.array([outputs(net, X) for net in nets])
    mean = vn.Ensemble(nets, [3, 1])
    assert_close(outputs(mean, X), np.average(each, 0, [3, 1]), 1e-4)
    if mix.rng.random() < 0.2:  # It takes a compile.
        assert_close(mean.to_jax(members=True)(mean.encode(X)), each, 1e-4)
    twins = study[members[[0, 0]]]
    given = {"epochs": 1, **mix.by_row("per", "sample_weight")}
    renewed = twins.with_params(twins.params)
    assert_close(outputs(renewed[1], X), each[0], 1e-5)
    both = renewed.train_more(mix.X, mix.y, lr=[0.0, 0.01], batch_size=[7, 30], **given)
    alone = renewed[1:].train_more(mix.X, mix.y, lr=0.01, batch_size=30, **given)
    assert_close(outputs(both[0], X), each[0], 1e-5)
    assert_close(outputs(both[1], X), outputs(alone[0], X))
    assert len(both.scores()) == 2


def a_learner_steps_each_member_as_it_would_alone(mix, study, folder):
    if mix.arguments["keep"] != "all":
        return
    learner, member, X = study.learner(), mix.rng.integers(len(study)), mix.new[0]
    x, shape = learner.encode(X), np.shape(mix.new[1])
    y = mix.rng.integers(2, size=(len(study), *shape)).astype(float)
    y[:, ::9] = np.nan
    weight, alone = mix.rng.poisson(1.0, (len(study), len(x))), study[[member]].learner()
    assert_close(learner(x)[member].ravel(), outputs(study[member], X).ravel(), 1e-4)
    losses = learner.step(x, y, weight)
    assert_close(losses[member], alone.step(x, y[member], weight[member])[0], 1e-4)
    learner.study().save(folder / "learner.npz")
    loaded = vn.load(folder / "learner.npz", FUNCTIONS).learner("cpu")
    assert_close(loaded.step(x[:7], y[0, :7]), learner.step(x[:7], y[0, :7]), 1e-5)
    alone.step(x[:7], y[0, :7])
    assert_close(loaded(x)[member].ravel(), outputs(alone.study()[0], X).ravel())
