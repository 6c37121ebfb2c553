"""The cuda engine's kernels for one shape: what they compute, and which calls get them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests import cards, oracle, workout
from tests.engines.test_contract import EVERY_LOSS, HELD, problem
from tests.gpu.test_cuda import interrupted, on_cuda
from tests.oracle import ACTIVATIONS
from tests.support import assert_same_members, regression, stored, train
from tests.workout import compiling_shapes
from vmapnets._engines import self_test, verdicts
from vmapnets._engines.cuda import card, shaped
from vmapnets._engines.cuda.engine import subject
from vmapnets._engines.verdicts import Paces, Verdict

X, Y = regression(150, 3)
KINDS = pytest.mark.parametrize("hidden", workout.SHAPES, ids=["in registers", "in a block"])


def compiling(setting):
    def run(*arguments, **named):
        with compiling_shapes(setting):
            return on_cuda(*arguments, **named)

    return run


always, never = compiling("always"), compiling("never")


def unalike(hidden, **shared):
    """Members of one shape that differ in every feature, and in when they stop."""
    base = vn.MLP(hidden=hidden, lr=0.02, batch_size=12, epochs=4, **shared)
    changes = [
        {},
        {"schedule": "cosine", "warmup": 0.3, "batch_size": 9},
        {"weight_decay": 0.3, "betas": (0.7, 0.9), "momentum": 0.8},
        {"clip_norm": 0.05, "batch_size": 11, "epochs": 6},
        {"dropout": 0.3, "epochs": 2},
        {"bootstrap": True, "patience": None},
        {"epochs": 0, "init_scale": 1.5},
        {"lr": 0.3, "patience": 1, "epochs": 9},
        {"batch_size": 10, "epochs": 1},
    ]
    return [replace(base, seed=seed, **change) for seed, change in enumerate(changes)]


@KINDS
def test_the_workout_passes(cuda, hidden):
    workout.shaped_workout(hidden)


@pytest.mark.slow
@settings(max_examples=16)
@given(
    hidden=st.lists(st.integers(1, 3), max_size=2) | st.lists(st.integers(1, 30), max_size=3),
    loss=st.sampled_from(EVERY_LOSS),
    activation=st.sampled_from(list(ACTIVATIONS)),
    optimizer=st.sampled_from(["adamw", "adam", "sgd"]),
)
def test_any_shape_and_rules_agree_with_numpy_by_hand(cuda, hidden, loss, activation, optimizer):
    mlps = unalike(tuple(hidden), loss=loss, activation=activation, optimizer=optimizer)[:7]
    x, y, weight = problem(loss)
    with pytest.warns(UserWarning, match="missing targets"):
        study = always(mlps, x, y, sample_weight=weight, validation=HELD)
    oracle.assert_matches(study, mlps, x, y, weight=weight, validation=HELD)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("feature", shaped.FEATURES)
def test_each_feature_is_compiled_in_when_it_alone_is_used(cuda, hidden, feature):
    x, y = X[:12].astype("f4"), Y[:12].astype("f4")
    fields, arguments = {
        "SHUFFLING": ({"batch_size": 5}, {}),
        "LONG_BATCHES": ({}, {"X": X.astype("f4"), "y": Y.astype("f4")}),
        "VALIDATION": ({"patience": 1, "lr": 0.3}, {"validation": 0.25}),
        "BOOTSTRAP": ({"bootstrap": True}, {}),
        "DROPOUT": ({"dropout": 0.3}, {}),
        "CLIPPING": ({"clip_norm": 0.01}, {}),
        "SCHEDULE": ({"warmup": 0.5}, {}),
        "DECAY": ({"weight_decay": 0.5}, {}),
        "ENCODINGS": ({"numbers": "robust"}, {}),
        "PAIRS": ({}, {"X": X[:12] + 1e9}),
    }[feature]
    plain = vn.MLP(hidden=hidden, optimizer="sgd", lr=0.05, batch_size=None, epochs=4)
    mlp = replace(plain, **{"weight_decay": 0} | fields)
    arguments = {"X": x, "y": y, "validation": None} | arguments
    data = arguments.pop("X"), arguments.pop("y")
    assert_same_members(always(mlp, *data, **arguments), train(mlp, *data, **arguments), 1e-5)
    loaded = card.cards()[0].loaded
    assert any(kernel.shape and kernel.features == (feature,) for kernel in loaded)


def test_members_that_share_a_warp_train_as_each_does_alone(cuda):
    mlps = unalike(workout.SHAPES[0], activation="elu")
    blown = replace(mlps[0], lr=1e30)
    with pytest.warns(UserWarning, match="1 of 10 members diverged"):
        together = always([*mlps[:3], blown, *mlps[3:]], X, Y)
    assert {"finished", "early_stopped", "diverged"} <= set(together.table()["status"])
    assert_same_members(together[[0, 1, 2, *range(4, 10)]], train(mlps, X, Y), 1e-4)
    # The same features keep the kernel the same, and each member is in another place of its warp.
    assert_same_members(together[[9, 8, 7, 6, 5, 4, 2, 1, 0]], always(mlps[::-1], X, Y))


@KINDS
@pytest.mark.parametrize(("first", "then"), [(always, never), (never, always)])
def test_the_two_kinds_of_kernel_resume_each_others_checkpoints(
    cuda, hidden, first, then, tmp_path
):
    mlps, path = unalike(hidden, activation="elu"), tmp_path / "checkpoint.npz"
    assert stored(interrupted(first, mlps, X, Y, checkpoint=path))["progress.batch"].any()
    assert_same_members(then(mlps, X, Y, checkpoint=path), train(mlps, X, Y), 1e-4)


def test_encodings_are_read_into_registers(cuda):
    frame = workout.WITH_GAPS[[0, "kind"]]
    mlps = vn.grid(hidden=(2,), numbers="robust", categories="target", batch_size=16, epochs=2)
    assert_same_members(always(mlps, frame, Y[:90]), train(mlps, frame, Y[:90]), 1e-4)
    assert any("IN_REGISTERS 1" in kernel.shape for kernel in card.cards()[0].loaded)


def test_a_shape_that_can_have_no_kernel_goes_to_the_general_one(cuda):
    mlps = vn.grid(hidden=[(4,) * 5, (300, 300), workout.SHAPES[0]], activation="tanh", epochs=1)
    assert "compiled for one shape" in reason(mlps, "always")
    assert_same_members(always(mlps, X, Y), train(mlps, X, Y), 1e-3)


def reason(mlps, setting="auto"):
    with compiling_shapes(setting):
        (text,) = set(vn.plan(mlps, X, Y, engine="cuda", device="gpu").table()["reason"])
    return text


LONG = vn.grid(hidden=(2, 2), batch_size=8, epochs=10**5, patience=None, seed=range(64))
SHORT = [replace(mlp, epochs=2) for mlp in LONG]


def test_a_shape_is_compiled_only_where_that_saves_more_than_it_costs(machine):
    assert "compiled for one shape" in reason(LONG)
    assert "no compile" in reason(SHORT) and "no compile" in reason(LONG, "never")
    wider = [replace(mlp, hidden=(16, 16)) for mlp in LONG]
    assert "compiled for each of 2 shapes" in reason(LONG + wider)


def test_a_search_over_hundreds_of_shapes_compiles_none_however_long_it_is(machine):
    hidden = [(first, second) for first in range(2, 22) for second in range(2, 17)]
    assert "no compile" in reason(
        vn.grid(hidden=hidden, epochs=10**6, patience=None, seed=range(3))
    )


def test_the_choice_goes_by_neither_what_is_compiled_nor_what_was_measured(machine):
    before = on_cuda(SHORT, X, Y)
    always(SHORT, X, Y)
    cards.keep(Verdict(True, Paces(1e6, 1e6)))
    machine.launches.clear()
    assert_same_members(on_cuda(SHORT, X, Y), before)
    assert "train_shaped" not in {launch[1] for launch in machine.launches}


def test_an_executors_workers_do_not_choose_by_the_members_that_they_happen_to_get(
    machine, monkeypatch
):
    monkeypatch.setattr(shaped, "COMPILE_SECONDS", 0)
    assert "compiled for one shape" in reason(SHORT)
    with ThreadPoolExecutor(1) as pool:
        study = on_cuda(SHORT, X, Y, executor=pool, prune=vn.Halving(1, 2))
    assert_same_members(study, never(SHORT, X, Y, prune=vn.Halving(1, 2)))


def test_a_card_that_fails_with_shapes_is_used_again_without_them(machine):
    cards.keep(Verdict(True))
    verdicts.keep(subject(card.cards()[0], "shaped"), Verdict(False))
    with pytest.raises(RuntimeError, match="failed its test"):
        train(SHORT, X, Y, device="gpu")
    with compiling_shapes("never"):
        assert set(train(SHORT, X, Y, device="gpu").table()["engine"]) == {"cuda"}


def test_a_card_is_tested_once_for_all_shapes(machine, monkeypatch):
    tested = []

    def passing(engine, index, length, variants):
        tested.extend(variants)
        return self_test.Outcome([], Verdict(True))

    monkeypatch.setattr(self_test, "run", passing)
    mlps = [mlp for hidden in workout.SHAPES for mlp in unalike(hidden, activation="elu")]
    with compiling_shapes("always"):
        train(mlps, X, Y, device="gpu")
    assert sorted(tested) == ["on_chip", "shaped"]
    assert sorted(machine.compiled) == ["on_chip", "shaped", "shaped"]


def test_an_unknown_setting_is_refused(machine):
    with pytest.raises(ValueError, match="SHAPES must be 'auto', 'always' or 'never'; got 'yes'"):
        compiling("yes")(SHORT, X, Y)
