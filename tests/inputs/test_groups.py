"""A group stays whole wherever rows are split."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, heard, stored, train

RNG = np.random.default_rng(3)
PATIENT = np.arange(1600) // 8
AGE, OWN, TOWN = RNG.normal(size=200), RNG.normal(size=200), RNG.integers(100, size=200)
X = pd.DataFrame({"age": AGE[PATIENT], "town": pd.Categorical(TOWN[PATIENT])})  # Towns are noise.
Y = (AGE + OWN)[PATIENT] + 0.1 * RNG.normal(size=1600)
MLP = vn.MLP(hidden=(), lr=0.02, epochs=10, categories="target", patience=None)


def reliance_on_town(net):
    """The weight for the town's mean is large if a patient's own rows are in that mean."""
    return abs(net.params[0][0][1, 0])


def test_target_means_leave_out_a_rows_whole_group(engine):
    grouped, ungrouped = (train(MLP, X, Y, groups=g, engine=engine) for g in (PATIENT, None))
    assert reliance_on_town(grouped[0]) < 0.25 < 0.6 < reliance_on_town(ungrouped[0])


def test_a_study_remembers_its_groups(tmp_path):
    train(MLP, X, Y, groups=PATIENT).save(tmp_path / "study.npz")
    study = vn.load(tmp_path / "study.npz")
    longer = train(replace(MLP, epochs=12), X, Y, groups=PATIENT)
    assert_same_members(study.train_more(X, Y, epochs=2, progress=False), longer)
    assert reliance_on_town(longer.refit(X, Y).nets[0]) < 0.25
    with heard():
        arrays = stored(longer.train_more(X, Y, epochs=0, validation=0.5))
    trained, _, held, _ = np.split(arrays["splits.rows"], arrays["splits.count"][0, :3].cumsum())
    assert len(held) == 800 and not np.isin(PATIENT[held], PATIENT[trained]).any()


@pytest.mark.parametrize(
    "follow_up",
    [
        lambda study, *rows, **groups: study.refit(*rows, **groups).nets[0],
        lambda study, *rows, **groups: study.train_more(*rows, epochs=10, **groups)[0],
    ],
    ids=["refit", "train_more"],
)
def test_other_rows_need_their_own_groups(follow_up):
    study = train(MLP, X, Y, groups=PATIENT)
    assert reliance_on_town(follow_up(study, X[80:], Y[80:], groups=PATIENT[80:])) < 0.25
    with pytest.warns(UserWarning, match="trained with groups, and these rows have none"):
        follow_up(study, X[80:], Y[80:])


def test_a_column_that_names_the_group_is_not_read():
    """Every training row reads zero for it, so its weights are never learned."""
    frame = X.assign(town=pd.Categorical(PATIENT))
    net = train(MLP, frame, Y, groups=PATIENT, validation=None)[0]
    np.testing.assert_array_equal(net.predict(frame), net.predict(frame.assign(town=-1)))


def test_groups_that_come_later_take_such_a_column_away():
    frame = X.assign(town=pd.Categorical(PATIENT))
    study = train(MLP, frame, Y, validation=None)
    more = study.train_more(frame[8:], Y[8:], epochs=1, groups=PATIENT[8:])
    np.testing.assert_array_equal(more.predict(frame[8:]), more.predict(frame[8:].assign(town=-1)))


def test_a_key_that_is_one_group_still_gets_target_means():
    per = PATIENT < 100
    given = {"per": per, "validation": None}
    assert_same_members(train(MLP, X, Y, groups=per, **given), train(MLP, X, Y, **given))


def test_studies_with_other_inner_folds_do_not_train_on_together(tmp_path):
    path = tmp_path / "run.npz"
    study = train(MLP, X, Y, groups=PATIENT, validation=None, checkpoint=path)
    other = train(replace(MLP, seed=1), X, Y, validation=None)
    with pytest.warns(UserWarning, match="different groups"):
        joined = vn.concat([study, other])
    np.testing.assert_array_equal(joined.predict(X), np.r_[study.predict(X), other.predict(X)])
    with pytest.raises(ValueError, match="keep='weights'"):
        joined.train_more(X, Y, epochs=1)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        train(MLP, X, Y, validation=None, checkpoint=path)


def test_out_of_bag_rows_are_said_to_share_their_groups():
    study = train(replace(MLP, bootstrap=True), X, Y, groups=PATIENT, validation=None)
    for use in (lambda: study.predict_held_out(X), lambda: study.ensemble(greedy=True)):
        with pytest.warns(UserWarning, match="draws rows and not groups"):
            use()


def test_copies_of_a_row_do_not_shrink_the_error_of_a_gap():
    mlps = vn.grid(hidden=(), lr=[0.0, 0.3], init_scale=0, epochs=3, batch_size=None, seed=[0, 1])

    def error(rows, groups):
        study = train(mlps, X[["age"]][rows], Y[rows], validation=PATIENT[rows] < 60, groups=groups)
        return study.summary()["gap_se"].max()

    once = error(slice(None, None, 8), None)
    assert error(slice(None), PATIENT) == pytest.approx(once, rel=0.2)
