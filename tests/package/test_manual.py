"""The manual's examples run and print what it shows, and each recipe does its task."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest

import vmapnets as vn
from tests.support import ROOT, examples

LATE_LIBRARIES = "onnxruntime", "flax.nnx", "shap"  # These lag behind a new Python or JAX.
RECIPES_PAGE = ROOT / "docs" / "recipes.md"
PAGES = {
    path.relative_to(ROOT).as_posix(): text
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if examples(text := path.read_text("utf-8")) and path != RECIPES_PAGE
}
RECIPES = dict(
    re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", RECIPES_PAGE.read_text("utf-8"), re.S | re.M)
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the examples of a text, and return their variables.

    Numbers depend on the processor's rounding, so only the words of an output are compared.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The outputs name the CPU.

    def words(text):
        return set(re.findall(r"[^\W\d]+", text))

    def run(text):
        names = {"__name__": "__main__"}
        for code, shown in examples(text):
            for library in LATE_LIBRARIES:
                if re.search(rf"\b{library.partition('.')[0]}\b", code):
                    pytest.importorskip(library, exc_type=ImportError)
            exec(code, names)
            printed = capsys.readouterr().out
            assert not shown or words(printed) == words(shown)
        return names

    return run


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_and_prints_what_it_shows(page, run):
    run(PAGES[page])


def optuna_prunes_and_gets_every_result(search, pruned, rmse, y_test, **_):
    assert len(search.trials) == 64 and all(trial.state.is_finished() for trial in search.trials)
    assert 5 < len(pruned) < 48 and all(trial.last_step < 40 for trial in pruned)
    assert rmse < 0.8 * y_test.std()


def a_line_has_the_bias_and_variance_of_least_squares(
    squared_bias, variance, Xs, ys, grid, truth, **_
):
    fits = [np.polyval(np.polyfit(x[:, 0], y, 1), grid[:, 0]) for x, y in zip(Xs, ys, strict=True)]
    expected = ((np.mean(fits, axis=0) - truth) ** 2).mean(), np.var(fits, axis=0).mean()
    np.testing.assert_allclose((squared_bias[0], variance[0]), expected, rtol=0.05)
    assert squared_bias[1] < squared_bias[0] / 20


def only_the_real_target_is_learned(p_value, real, shuffled, **_):
    assert p_value == pytest.approx(1 / 200) and real > 0.4 and max(shuffled) < 0.1


def more_rows_give_less_error(curve, **_):
    assert list(curve.index) == [25, 50, 100, 200] and curve.is_monotonic_decreasing


def the_learning_rate_leaves_its_first_range(winner, population, **_):
    assert winner["lr"] > 1e-3 and winner["val_accuracy"] > 0.93
    assert set(population.table()["epochs_run"]) == {27}


def the_ensemble_recovers_from_the_drift(errors, **_):
    assert max(errors[299], errors[-1]) < 0.2 < 1 < errors[300]
    assert len(vn.load("stream.npz").learner()) == 20


def each_network_draws_its_own_image(fields, coordinates, images, enlarged, **_):
    drawn = fields.predict(coordinates(8)).T.reshape(images.shape)
    assert np.abs(drawn - images).mean(axis=(1, 2)).max() < 0.05
    np.testing.assert_allclose(enlarged[:, ::31, ::31], drawn[:, ::7, ::7], atol=1e-4)


def both_methods_rank_the_columns(ranks, **_):
    assert [np.argsort(each).tolist() for each in ranks.values()] == [[1, 2, 0]] * 2


def the_true_parameters_are_found(mean, shape, **_):
    assert mean == pytest.approx(100, rel=0.15) and shape == pytest.approx(2, rel=0.25)


def the_forecast_beats_the_naive_one_but_not_the_noise(error, naive, by_period, **_):
    assert 2.8 < error < 0.9 * naive and by_period.shape == (5, 2)


def the_file_predicts_as_the_ensemble_does(study, X, y, prediction, low, high, **_):
    calibrated = study.best().calibrate(X[500:700], y[500:700])
    expected = calibrated.predict(X[700:]), *calibrated.predict_interval(X[700:])
    np.testing.assert_allclose((prediction, low, high), expected, rtol=1e-4)
    assert 0.8 < y[700:].between(low, high).mean() < 0.97 and (high - low).max() < 100e3
    assert {"town=bonn", "town=kiel", "town is missing"} < set(calibrated.input_names)


def the_event_files_hold_the_history(study, mlps, **_):
    from tensorboardX.proto.event_pb2 import Event

    for mlp, expected in zip(mlps, study.history["val_loss"], strict=True):
        (path,) = Path(f"runs/lr={mlp.lr}").iterdir()
        content, logged = path.read_bytes(), {}
        while content:  # A record is its length, a checksum, the event and another checksum.
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            for value in event.summary.value:
                logged[value.tag, event.step] = value.simple_value
        assert [logged["val_loss", epoch] for epoch in range(1, 21)] == expected.tolist()


def the_checkpoint_holds_the_run(study, **_):
    assert vn.load("run.npz").table().equals(study.table())


# Each check gets the variables that its recipe has left.
CHECKS = {
    "Search with Optuna, and prune trials": optuna_prunes_and_gets_every_result,
    "Run a simulation study": a_line_has_the_bias_and_variance_of_least_squares,
    "Run a permutation test": only_the_real_target_is_learned,
    "Train on subsets of the rows": more_rows_give_less_error,
    "Run population-based training": the_learning_rate_leaves_its_first_range,
    "Keep an online ensemble": the_ensemble_recovers_from_the_drift,
    "Fit a network to each image": each_network_draws_its_own_image,
    "Explain a model with feature importance and SHAP": both_methods_rank_the_columns,
    "Fit a custom likelihood": the_true_parameters_are_found,
    "Backtest a forecast": the_forecast_beats_the_naive_one_but_not_the_noise,
    "Turn a messy CSV into an ONNX model with intervals": the_file_predicts_as_the_ensemble_does,
    "Log to TensorBoard": the_event_files_hold_the_history,
    "Train on a GPU in Colab": the_checkpoint_holds_the_run,
}


@pytest.mark.slow
@pytest.mark.parametrize("task", RECIPES)
def test_a_recipe_does_its_task(task, run):
    CHECKS[task](**run(RECIPES[task]))
