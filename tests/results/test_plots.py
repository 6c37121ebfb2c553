import sys
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import LogNorm
from scipy.stats import loguniform, uniform

import vmapnets as vn
from tests.support import classification, regression, run_python, train

AWKWARD = ["$a$ or $b$", r"$\nonsense$", "<b>bold</b>", "_hidden"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def study():
    hidden = [(16,), (4, 4), (), (4,)]
    mlps = vn.grid(hidden=hidden, lr=[0.1, 0.001, 0.01], epochs=25, patience=3, seed=range(3))
    return train(mlps, *regression())


@pytest.fixture(scope="module")
def unstable():
    mlps = vn.grid(hidden=[(), (4,)], optimizer="sgd", lr=[0.01, 0.1, 1e9], epochs=10)
    with pytest.warns(UserWarning, match="diverged"):
        return train(mlps, *regression())


@pytest.fixture(scope="module")
def large():
    axes = {"lr": np.geomspace(1e-4, 1e-1, 50), "momentum": np.linspace(0, 0.99, 50)}
    mlps = vn.grid(hidden=(), optimizer="sgd", epochs=3, **axes)
    return train(mlps, *regression(rows=16), keep="scores")


def texts(artists):
    return [artist.get_text() for artist in artists]


def cells(ax):
    return ax.images[0].get_array().filled(np.nan)


def rendered_texts(ax, path):
    """What a reader sees. Mathematics comes out in pieces, so it would not be found whole."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(path / "figure.svg")
    return [
        node.text or "" for node in ElementTree.parse(path / "figure.svg").iterfind(".//{*}text")
    ]


@pytest.mark.parametrize("loss", [None, "val_loss", "train_loss"])
def test_grey_curves_are_the_history(study, loss):
    ax = study.plot.curves(loss=loss)
    assert ax.get_ylabel() == (loss or "val_loss")
    history, epochs = study.history[ax.get_ylabel()], study.table()["epochs_run"]
    assert epochs.nunique() > 1
    for points, curve, count in zip(ax.collections[0].get_segments(), history, epochs, strict=True):
        np.testing.assert_array_equal(points[:, 0], np.arange(1, count + 1))
        np.testing.assert_array_equal(points[:, 1], curve[:count])


def test_coloured_curves_are_the_medians_of_the_best_configurations(study):
    ax, table = study.plot.curves(), study.table()
    best = study.summary().head(5)
    assert texts(ax.get_legend().get_texts()) == [
        f"hidden={row.hidden}, lr={row.lr}" for row in best.itertuples()
    ]
    for line, config in zip(ax.lines, best["config"], strict=True):
        losses = study.history["val_loss"][table["config"] == config]
        curve = np.nanmedian(losses[:, np.isfinite(losses).mean(axis=0) >= 0.5], axis=0)
        np.testing.assert_allclose(line.get_ydata(), curve, rtol=1e-6)
        kept = table["best_epoch"][table["config"] == config].median()
        assert line.get_xdata()[line.get_markevery()] == int(kept)
        assert ax.get_ylim()[0] < np.nanmin(curve) < ax.get_ylim()[1]


def test_a_large_study_without_validation_rows_draws_a_sample_of_training_curves(large):
    ax = large.plot.curves()
    known = {tuple(curve.tolist()) for curve in large.history["train_loss"]}
    drawn = [tuple(points[:, 1]) for points in ax.collections[0].get_segments()]
    assert len(drawn) == 2000 and set(drawn) <= known
    with pytest.raises(ValueError, match="No member of this study has a val_loss"):
        large.plot.curves(loss="val_loss")


def test_members_that_blow_up_do_not_flatten_the_rest():
    mlps = vn.grid(hidden=(), optimizer="sgd", lr=[0.01, 0.02, 0.03, 0.05, 0.1, 2.0], epochs=5)
    study = train(mlps, *regression())
    losses = study.table()["val_rmse"].to_numpy()
    assert study.history["val_loss"].max() > 1e6 and losses[-1] > 3 * losses[:-1].max()
    assert study.plot.curves().get_ylim()[1] < 20
    image = study.plot.heatmap("lr", "hidden").images[0]
    assert image.get_clim() == (losses.min(), losses[:-1].max())
    assert image.colorbar.extend == "max"
    image = study.plot.heatmap("lr", "hidden", value="val_r2").images[0]
    assert image.get_clim()[0] == study.table()["val_r2"][:-1].min()
    assert image.colorbar.extend == "min"


@pytest.mark.parametrize("value", [None, "val_r2", "epochs_run"])
def test_cells_are_means_of_the_table_in_natural_order(study, value):
    ax = study.plot.heatmap("hidden", "lr", value=value)
    hidden, rates, name = [(), (4,), (16,), (4, 4)], [0.001, 0.01, 0.1], value or "val_rmse"
    means = dict(study.table().groupby(["lr", "hidden"])[name].mean().items())
    expected = np.array([[means[lr, widths] for widths in hidden] for lr in rates])
    np.testing.assert_allclose(cells(ax), expected)
    assert texts(ax.get_xticklabels()) == ["()", "(4,)", "(16,)", "(4, 4)"]
    assert texts(ax.get_yticklabels()) == ["0.001", "0.01", "0.1"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("hidden", "lr")
    assert ax.images[0].colorbar.ax.get_ylabel() == name
    assert len(ax.texts) == expected.size
    for text in ax.texts:
        column, row = text.get_position()
        assert float(text.get_text()) == pytest.approx(expected[row, column], rel=0.006)


@pytest.mark.parametrize(("value", "best"), [("val_rmse", np.argmin), ("val_r2", np.argmax)])
def test_the_best_cell_is_the_brightest(study, value, best):
    ax = study.plot.heatmap("hidden", "lr", value=value)
    brightness = ax.images[0].to_rgba(cells(ax))[..., :3] @ [0.2, 0.7, 0.1]
    assert brightness.flat[best(cells(ax))] == brightness.max() > brightness.min()


def test_the_default_value_is_the_metric_on_test_rows():
    mlps = vn.grid(hidden=(4,), activation=["tanh", "relu"], clip_norm=[None, 1.0], epochs=2)
    ax = train(mlps, *classification(), cv=2, metric="f1_macro").plot.heatmap(
        "activation", "clip_norm"
    )
    assert ax.images[0].colorbar.ax.get_ylabel() == "test_f1_macro"
    assert texts(ax.get_xticklabels()) == ["relu", "tanh"]
    assert texts(ax.get_yticklabels()) == ["1", "None"]


def test_scores_over_decades_get_a_logarithmic_scale_with_plain_numbers():
    X, _ = regression()
    mlps = vn.grid(hidden=(), optimizer="sgd", lr=[0.001, 0.01, 0.1], epochs=[5, 10])
    ax = train(mlps, X, X.sum(axis=1)).plot.heatmap("lr", "epochs")
    assert isinstance(ax.images[0].norm, LogNorm)
    ax.images[0].set_cmap("magma")
    ax.figure.canvas.draw()
    assert "1" in texts(ax.images[0].colorbar.ax.get_yticklabels())


def test_diverged_cells_are_empty_and_say_so(unstable):
    ax = unstable.plot.heatmap("lr", "hidden")
    assert np.isnan(cells(ax)).tolist() == [[False, False, True]] * 2
    assert [t.get_position() for t in ax.texts if t.get_text() == "diverged"] == [(2, 0), (2, 1)]
    assert ax.images[0].colorbar.ax.get_ylabel() == "val_rmse (grey: diverged)"


def test_a_cell_counts_the_members_that_its_mean_leaves_out(unstable):
    ax = unstable.plot.heatmap("hidden", "seed")
    assert all(text.endswith("\n1 diverged") for text in texts(ax.texts)) and len(ax.texts) == 2


def test_a_pair_that_was_not_trained_is_not_called_diverged(study):
    ax = study[3:].plot.heatmap("hidden", "lr")
    assert np.isnan(cells(ax)).sum() == 1 and len(ax.texts) == 11
    assert ax.images[0].colorbar.ax.get_ylabel() == "val_rmse"


def colour_at(ax, column, row):
    ax.figure.canvas.draw()
    x, y = ax.transData.transform((column - 0.4, row - 0.4)).round().astype(int)
    return np.asarray(ax.figure.canvas.buffer_rgba())[-y, x, :3].tolist()


def test_grey_means_diverged_and_nothing_else(unstable):
    ax = unstable[:-1].plot.heatmap("lr", "hidden")
    assert colour_at(ax, 2, 0) == [204] * 3 and colour_at(ax, 2, 1) == [255] * 3


@pytest.fixture(scope="module")
def drawn():
    fields = {"lr": loguniform(1e-4, 1e-1), "momentum": uniform(0, 0.9), "batch_size": [32, 64]}
    mlps = vn.sample(
        100, hidden=lambda rng: rng.integers(2, 60), optimizer="sgd", epochs=2, **fields
    )
    return train(mlps, *regression())


def test_the_map_of_a_random_search_has_the_means_of_equally_full_bins(drawn):
    ax, table = drawn.plot.heatmap("lr", "momentum"), drawn.table()
    bins = [pd.qcut(table[name], 5) for name in ("momentum", "lr")]
    expected = table.groupby(bins, observed=False)["val_rmse"].mean().unstack()
    np.testing.assert_allclose(cells(ax), expected)
    assert ax.get_xticks().tolist() == [-0.5, 0.5, 1.5, 2.5, 3.5, 4.5]
    edges = np.array(texts(ax.get_xticklabels()), float)
    np.testing.assert_allclose(edges, np.sort(table["lr"])[[0, 20, 40, 60, 80, 99]], rtol=0.05)
    for name in ("lr", "hidden"):
        ax = drawn.plot.heatmap(name, "batch_size")
        assert cells(ax).shape == (2, 8) and np.isfinite(cells(ax)).all()
    assert texts(ax.get_xticklabels())[0].startswith(f"{min(table['hidden'])} to (")


def test_slices_have_a_dot_for_each_configuration_and_a_line_of_medians(study):
    panels, summary = study.plot.slices(), study.summary().sort_values("config")
    assert [ax.get_xlabel() for ax in panels] == ["hidden", "lr"]
    assert panels[0].get_ylabel() == "val_rmse"
    assert texts(panels[1].get_xticklabels()) == ["0.001", "0.01", "0.1"]
    dots, best = (collection.get_offsets() for collection in panels[1].collections)
    np.testing.assert_allclose(dots[:, 1], summary["val_rmse"])
    np.testing.assert_array_equal(dots[:, 0].round(), np.log10(summary["lr"]).round() + 3)
    assert best[0, 1] == pytest.approx(summary["val_rmse"].min())
    medians = summary.groupby("lr")["val_rmse"].median()
    np.testing.assert_allclose(panels[1].lines[0].get_ydata(), medians)


def test_slices_of_drawn_numbers_lie_on_a_scale_that_suits_them(drawn):
    panels = {ax.get_xlabel(): ax for ax in drawn.plot.slices(value="val_r2")}
    assert (panels["lr"].get_xscale(), panels["momentum"].get_xscale()) == ("log", "linear")
    best = drawn.table().sort_values("val_r2").iloc[-1]
    np.testing.assert_allclose(panels["lr"].collections[1].get_offsets()[0], [best.lr, best.val_r2])


def test_slices_show_many_shapes_as_depth_and_width():
    hidden = [(), *((width,) for width in range(1, 9)), *((width, 4) for width in range(2, 8))]
    study = train(vn.grid(hidden=hidden, lr=[0.01, 0.1], epochs=1), *regression())
    depth, width, lr = study.plot.slices()
    assert [ax.get_xlabel() for ax in (depth, width, lr)] == ["depth", "width", "lr"]
    shapes = study.table()["hidden"]
    np.testing.assert_array_equal(depth.collections[0].get_offsets()[:, 0].round(), shapes.map(len))
    mean_widths = [np.mean(shape or 0) for shape in shapes]
    ticks = np.array(texts(width.get_xticklabels()), float)
    places = width.collections[0].get_offsets()[:, 0].round().astype(int)
    np.testing.assert_array_equal(ticks[places], mean_widths)
    for count, names in ((2, ["hidden", "lr"]), (3, ["depth", "width", "lr"])):
        assert [ax.get_xlabel() for ax in study.plot.slices(plt.subplots(count)[1])] == names


def test_the_star_of_the_slices_is_the_best_of_the_summary_and_not_a_pruned_one():
    mlps = vn.grid(hidden=4, lr=[0.001, 0.1], epochs=6)
    study = train(mlps, *regression(), callback=lambda study: [False, True], every=5)
    scores = study.summary()["val_rmse"]
    assert study.plot.slices()[0].collections[1].get_offsets()[0, 1] == scores[0] > scores[1]


def test_slices_mark_what_diverged_on_given_axes(unstable):
    _, given = plt.subplots(1, 2)
    assert list(unstable.plot.slices(given)) == list(given) and len(plt.get_fignums()) == 1
    assert given[1].lines[1].get_xdata().round().tolist() == [2, 2]


def test_a_labelled_curve_is_never_cut_off():
    mlps = vn.grid(hidden=(), optimizer="sgd", lr=[0.05, 0.1, 2.0], epochs=5)
    ax = train(mlps, *regression()).plot.curves()
    assert ax.get_ylim()[1] > max(line.get_ydata().max() for line in ax.lines) > 1e6


def test_the_curves_of_keys_are_each_keys_best_from_the_lowest_loss_to_the_highest():
    mlps = vn.grid(hidden=(), lr=[1e-4, 0.1], epochs=10)
    study = train(mlps, *regression(450), per=np.arange(450) % 9)
    best = study.summary().drop_duplicates("key").sort_values("val_loss")[::2]
    legend = study.plot.curves().get_legend()
    assert legend.get_title().get_text().startswith("The best for each key: 5 of 9")
    assert texts(legend.get_texts()) == [f"key={r.key}, lr={r.lr}" for r in best.itertuples()]


def test_a_large_map_has_a_few_round_ticks_in_their_true_places(large):
    ax, table = large.plot.heatmap("lr", "momentum"), large.table()
    np.testing.assert_array_equal(
        cells(ax), table.pivot(index="momentum", columns="lr", values="train_rmse")
    )
    assert not ax.texts
    assert texts(ax.get_yticklabels()) == ["0", "0.2", "0.4", "0.6", "0.8", "0.99"]
    rates = np.array(texts(ax.get_xticklabels()), float)
    np.testing.assert_allclose(ax.get_xticks(), 49 * np.log10(rates / 1e-4) / 3, atol=0.05)


def test_close_numbers_get_different_labels():
    study = train(vn.grid(hidden=(), lr=[0.010001, 0.010002], epochs=1), *regression())
    assert texts(study.plot.heatmap("lr", "seed").get_xticklabels()) == ["0.010001", "0.010002"]


@pytest.mark.parametrize("column", ["key", "target", "inputs"])
def test_names_stay_text(column, tmp_path):
    X, y = regression(targets=4 if column == "target" else None)
    mlps, arguments, shown = vn.MLP(hidden=(), epochs=2), {}, AWKWARD
    if column == "key":
        arguments = {"per": AWKWARD * 30}
    elif column == "target":
        y, arguments = pd.DataFrame(y, columns=AWKWARD), {"per_target": True}
    else:
        X, inputs = pd.DataFrame(X, columns=AWKWARD), [(name,) for name in AWKWARD]
        mlps, shown = vn.grid(hidden=(), epochs=2, inputs=inputs), list(map(str, inputs))
    plot = train(mlps, X, y, **arguments).plot
    legend = rendered_texts(plot.curves(), tmp_path)
    assert all(any(f"{column}={name}" in text for text in legend) for name in shown)
    assert set(shown) <= set(rendered_texts(plot.heatmap(column, "lr"), tmp_path))
    assert set(shown) <= set(rendered_texts(plot.heatmap("lr", column), tmp_path))
    if column == "inputs":
        assert set(shown) <= set(rendered_texts(plot.slices()[0], tmp_path))


def test_given_axes_are_drawn_on_and_returned(study):
    _, (left, right) = plt.subplots(1, 2)
    assert study.plot.curves(left) is left and left.lines
    assert study.plot.heatmap("lr", "seed", ax=right) is right and right.images
    assert len(plt.get_fignums()) == 1


def test_one_member_or_only_diverged_ones_can_be_drawn(study, unstable):
    ax = study[:1].plot.curves()
    assert texts(ax.get_legend().get_texts()) == ["hidden=(16,)"]
    ax.figure.canvas.draw()
    for part in (study[:1], unstable[unstable.table()["status"] == "diverged"]):
        ax = part.plot.heatmap("lr", "hidden")
        ax.figure.canvas.draw()
        np.testing.assert_array_equal(cells(ax)[:, 0], part.table()["val_rmse"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.plot.heatmap("hiden", "lr"), "Did you mean 'hidden'"),
        (lambda s: s.plot.heatmap("lr", "lr"), "must be different columns"),
        (lambda s: s.plot.heatmap("lr", "seed", value="status"), "value must be one of"),
        (lambda s: s.plot.curves(loss="test_loss"), "loss must be one of"),
        (lambda s: s[:0].plot.heatmap("lr", "seed"), "no members"),
        (lambda s: s[:0].plot.curves(), "No member"),
        (lambda s: s[:3].plot.slices(), "No field varies"),
        (lambda s: s.plot.slices([]), "one for each of hidden, lr"),
    ],
)
def test_mistakes_are_explained_and_leave_no_figure(study, call, message):
    with pytest.raises(ValueError, match=message):
        call(study)
    assert not plt.get_fignums()


def test_matplotlib_is_optional(study, monkeypatch):
    run_python("import sys, vmapnets; vmapnets.Study; assert 'matplotlib' not in sys.modules")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        study.plot.curves()
