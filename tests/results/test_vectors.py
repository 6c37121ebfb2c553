"""A column of vectors, against a plain list of lists."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import vmapnets as vn
from tests.support import assert_same_members, flat, regression, train
from vmapnets._model.vectors import Vectors

VECTOR = st.lists(st.integers(-9, 9).map(float), max_size=4)


def column(lists):
    return Vectors.of(np.array(values, np.float32) for values in lists)


def listed(vectors):
    return [vector.tolist() for vector in vectors]


@given(st.lists(st.tuples(VECTOR, VECTOR, st.booleans()), min_size=1, max_size=8), st.data())
def test_it_behaves_as_a_list(rows, data):
    own, other, mask = map(list, zip(*rows, strict=True))
    places = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
    mixed = [a if is_own else b for a, b, is_own in rows]
    vectors = column(own).where(np.array(mask), column(other))
    assert listed(vectors) == mixed

    taken, expected = vectors.take(np.array(places)), [mixed[place] for place in places]
    assert listed(taken) == listed(taken.copy()) == expected
    assert listed(pickle.loads(pickle.dumps(taken))) == expected
    assert taken.flat().tolist() == [value for vector in expected for value in vector]
    assert listed(vectors.take(np.tile(places, 40)).copy()) == 40 * expected
    assert taken.padded(4, 0.5).tolist() == [(vector + [0.5] * 4)[:4] for vector in expected]

    vectors.put(np.array(places), column(own).take(np.array(places)))
    assert listed(vectors) == [own[i] if i in places else v for i, v in enumerate(mixed)]
    vectors.drop(np.array(places))
    assert listed(vectors) == [[] if i in places else v for i, v in enumerate(mixed)]
    assert listed(taken) == expected


def test_a_few_members_do_not_carry_their_whole_buffer_into_a_pickle():
    vectors = Vectors.of_rows(np.ones((1000, 1000), np.float32))
    assert len(pickle.dumps(vectors.take(np.array([3, 500])))) < 9000


def test_weights_that_are_both_best_and_last_are_pickled_once():
    X, y = regression()
    study = train(vn.grid(hidden=(64, 64), epochs=2, seed=range(20)), X, y, keep="weights")
    content = pickle.dumps(study)
    assert len(content) < 1.2 * sum(flat(net).nbytes for net in study)
    assert_same_members(pickle.loads(content), study)
    assert len(pickle.dumps(pickle.loads(content))) < 1.01 * len(content)
