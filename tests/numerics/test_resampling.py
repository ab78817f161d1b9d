import numpy as np
from scipy import stats

from bayeskme.numerics.partition import cell_members, centre_within, ranks_within
from bayeskme.numerics.resampling import p_value, relabellings, sign_flips
from tests.oracles import close

LABELS, STRATA = np.array([1, 0, 2, 0, 1, 0, 1]), np.array([5, -1, 5, 5, -1, 5, 9])


def test_few_relabellings_appear_once_each_and_keep_to_their_strata():
    columns, exhaustive = relabellings(LABELS, STRATA, 23, 0)
    assert exhaustive and np.unique(columns, axis=1).shape == columns.shape == (7, 12 * 2)
    close(columns[:, 0], LABELS)
    for cell in (s == STRATA for s in (5, -1, 9)):
        assert (np.sort(columns[cell].T) == np.sort(LABELS[cell])).all()
    assert np.unique(sign_flips(4, 99, 0).columns, axis=1).shape == (4, 16)


def test_many_relabellings_are_uniform():
    draws = [relabellings(LABELS, STRATA, 22, key).columns[:, 1:] for key in range(50)]
    counts = np.unique(np.hstack(draws), axis=1, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_random_signs_are_fair_and_start_with_the_observed_ones():
    signs = sign_flips(70, 999, 0).columns
    assert (signs[:, 0] == 1).all() and set(signs.ravel()) == {-1, 1}
    assert np.abs(np.corrcoef(signs) - np.eye(70)).max() < 0.16 and abs(signs.mean()) < 0.02


def test_the_p_value_counts_ties_and_the_observation():
    assert p_value(np.array([1, 1 - 1e-12, 0, 0]), 1e-9) == 0.5
    assert np.isnan(p_value(np.array([np.nan, 0, 0])))


def test_cells():
    cells = np.array([1, 0, 1, 1])
    assert [rows.tolist() for rows in cell_members(cells)] == [[1], [0, 2, 3]]
    close(ranks_within(cells), [0, 0, 1, 2])
    close(centre_within(np.array([[1.0], [7], [2], [6]]), cells - 5)[:, 0], [-2, 0, -1, 3])
