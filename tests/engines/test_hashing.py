"""The counted randomness behaves like real randomness."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from vmapnets._rules import hashing

KEYS = hashing.seed_keys(np.arange(20_000))
UNLIKELY = 1e-4


def count(n):
    return np.arange(n, dtype=np.uint32)


def assert_uncorrelated(columns):
    """Each pair of columns, by the largest of their correlations."""
    scores = np.corrcoef(columns.T)[np.triu_indices(columns.shape[1], 1)] * np.sqrt(len(columns))
    assert np.abs(scores).max() < stats.norm.isf(UNLIKELY / len(scores))


@given(st.integers(1, 3000), st.integers(0, 10**6))
def test_row_order_is_a_permutation(rows, epoch):
    order = hashing.row_order(KEYS[:3], epoch, rows)
    np.testing.assert_array_equal(np.sort(order), np.tile(np.arange(rows), (3, 1)))


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_every_order_of_a_few_rows_is_equally_likely(rows):
    counts = np.unique(hashing.row_order(KEYS, 0, rows), axis=0, return_counts=True)[1]
    assert len(counts) == np.prod(np.arange(1, rows + 1))
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.parametrize("rows", [17, 64, 250])
def test_rows_and_their_neighbours_land_anywhere(rows):
    order = hashing.row_order(KEYS, 3, rows).astype(int)
    assert stats.chisquare(np.bincount(order[:, 0])).pvalue > UNLIKELY
    assert stats.chisquare(np.bincount((order[:, 1] - order[:, 0]) % rows)[1:]).pvalue > UNLIKELY


def test_neighbouring_seeds_and_epochs_are_unrelated():
    assert_uncorrelated(hashing.initial_weight(KEYS[:40, None], 0, count(5000)).T)
    assert_uncorrelated(
        np.array([hashing.initial_weight(KEYS[:1], n, count(5000)) for n in range(8)]).T
    )
    assert_uncorrelated(hashing.row_order(KEYS[:20], 0, 2000).T)
    assert_uncorrelated(np.concatenate([hashing.row_order(KEYS[:1], e, 2000) for e in range(20)]).T)
    assert len(set(KEYS)) == len(KEYS)


def test_initial_weights_are_uniform():
    weights = hashing.initial_weight(KEYS[:1], 0, count(100_000))
    assert stats.kstest(weights, stats.uniform(-1, 2).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_independent_between_units_and_between_rows(rate):
    def dropped(rows, units):
        row_keys = hashing.dropout_row_key(KEYS[:1], 0, count(rows))
        return (
            hashing.dropout_draw(
                row_keys[:, None], hashing.dropout_unit_key(count(1), count(units))
            )
            < rate * 2**32
        )

    many_rows = dropped(20_000, 128)
    assert stats.binomtest(int(many_rows.sum()), many_rows.size, rate).pvalue > UNLIKELY
    assert_uncorrelated(many_rows)
    assert_uncorrelated(dropped(128, 2000).T)


def test_a_resample_leaves_out_the_usual_share():
    drawn = hashing.resampled(KEYS[:1], count(50_000), np.uint32(50_000))
    assert 1 - len(set(drawn)) / 50_000 == pytest.approx(np.exp(-1), abs=0.005)
