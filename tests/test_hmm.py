"""Fitting hidden Markov models."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from chains import logs_of, normal_hmm, textbook
from scipy.optimize import minimize
from scipy.special import expit
from support import assert_same_estimates, em

import latentkit as lk

TRUTH = normal_hmm([0.7, 0.3], [[0.9, 0.1], [0.2, 0.8]], [0, 3], [1, 0.5])
LENGTHS = [60, 1, 25, 114, 40, 2, 58]
X, PATH = TRUTH.sample(LENGTHS, seed=1)
SEQUENCES = np.split(X, np.cumsum(LENGTHS)[:-1])
MODEL = lk.HMM(lk.Gaussian(), 2)


@pytest.fixture(scope="module")
def fit():
    return lk.fit(MODEL, SEQUENCES)


@pytest.fixture(scope="module")
def interleaved():
    """A long table in order of time, as logs are."""
    table = pd.DataFrame({"id": np.repeat(list("gbdeacf"), LENGTHS), "y": X[:, 0]})
    return table.iloc[np.argsort(table.groupby("id").cumcount().to_numpy(), kind="stable")]


def test_the_log_likelihood_belongs_to_the_estimates(fit):
    by_sequence = [textbook(logs_of(fit.estimates, sequence))[0] for sequence in SEQUENCES]
    np.testing.assert_allclose(fit.log_prob(SEQUENCES), by_sequence, rtol=1e-12)
    assert fit.log_likelihood == pytest.approx(sum(by_sequence), rel=1e-12)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + 7 * np.log(300))
    assert fit.icl == pytest.approx(fit.bic - 2 * np.log(fit.posterior(SEQUENCES).max(axis=1)).sum())
    assert (fit.converged, fit.n_obs, fit.n_groups) == (True, 300, 7)
    assert "300 steps in 7 sequences" in repr(fit)


@pytest.mark.slow
def test_every_way_to_give_sequences_gives_the_same_fit(fit, interleaved):
    padded = np.full((7, 114, 1), np.nan)
    for row, sequence in zip(padded, SEQUENCES, strict=True):
        row[: len(sequence)] = sequence
    for data, keywords in [
        (X, {"lengths": LENGTHS}),
        (X[:, 0], {"groups": np.repeat([5, 3, 9, 1, 0, 2, 7], LENGTHS)}),
        ([sequence[:, 0].tolist() for sequence in SEQUENCES], {}),
        ([pd.DataFrame({"y": sequence[:, 0]}) for sequence in SEQUENCES], {}),
        (padded, {}),
        (interleaved, {"groups": "id"}),
        (interleaved, {"groups": interleaved["id"]}),
        (pl.DataFrame(interleaved.to_dict("list")), {"groups": "id"}),
    ]:
        assert_same_estimates(lk.fit(MODEL, data, **keywords).estimates, fit.estimates, 1e-12)


def test_outputs_keep_the_row_order_and_remember_the_groups(fit, interleaved):
    from_table = lk.fit(MODEL, interleaved, groups="id")
    np.testing.assert_array_equal(from_table.predict(interleaved), fit.predict(SEQUENCES)[interleaved.index])
    np.testing.assert_allclose(
        from_table.posterior(interleaved), fit.posterior(SEQUENCES)[interleaved.index], atol=1e-9
    )
    np.testing.assert_allclose(from_table.log_prob(interleaved), fit.log_prob(SEQUENCES))


@pytest.mark.slow
def test_a_weight_of_two_is_a_repeated_sequence():
    weights = np.array([2, 1, 0, 1, 3, 1, 1])
    repeated = em(MODEL, [s for s, count in zip(SEQUENCES, weights, strict=True) for _ in range(count)], TRUTH, 3)
    for given in (weights, np.repeat(weights, LENGTHS)):
        weighted = em(MODEL, SEQUENCES, TRUTH, 3, weights=given)
        assert_same_estimates(weighted.estimates, repeated.estimates, 1e-11)
        assert weighted.bic == pytest.approx(repeated.bic, rel=1e-12)


def test_a_label_start_counts_the_transitions_within_sequences():
    within = np.ones(299, bool)
    within[np.cumsum(LENGTHS)[:-1] - 1] = False
    counts = np.bincount(2 * PATH[:-1] + PATH[1:], within).reshape(2, 2)
    step = em(MODEL, SEQUENCES, PATH, 1).estimates
    np.testing.assert_allclose(step["transitions"], counts / counts.sum(axis=1, keepdims=True), atol=1e-8)
    np.testing.assert_allclose(step["means"][:, 0], [X[k == PATH].mean() for k in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [lk.EM(), lk.AnnealedEM(), lk.StochasticEM(), lk.HardEM()], ids=repr)
@pytest.mark.matrix(every=2)
def test_every_algorithm_serves(fit, algorithm):
    other = lk.fit(MODEL, SEQUENCES, algorithm=algorithm, n_starts=1)
    assert other.converged
    assert (np.diff(other.history[algorithm.warm_up :]) > -1e-9).all()
    assert other.log_likelihood == pytest.approx(fit.log_likelihood, abs=1.0 if type(algorithm) is lk.HardEM else 1e-6)


@pytest.mark.slow
def test_hard_em_is_viterbi_training():
    hard = lk.fit(MODEL, SEQUENCES, algorithm=lk.HardEM(), init=TRUTH)
    assert hard.objective == pytest.approx(sum(textbook(logs_of(hard.estimates, s))[4] for s in SEQUENCES), rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[300], [2] * 150])
def test_a_stationary_start_is_truly_maximised(lengths):
    sequences = np.split(X, np.cumsum(lengths)[:-1])
    fit = lk.fit(lk.HMM(lk.Gaussian(), 2, initial="stationary"), sequences)
    np.testing.assert_allclose(fit.estimates["initial"] @ fit.estimates["transitions"], fit.estimates["initial"])
    assert (fit.converged, fit.n_params) == (True, 6)

    def loss(logits):
        a, b = expit(logits)
        chain = {"initial": np.array([b, a]) / (a + b), "transitions": np.array([[1 - a, a], [b, 1 - b]])}
        return -sum(textbook(logs_of({**fit.estimates, **chain}, sequence))[0] for sequence in sequences)

    assert -minimize(loss, [-2, -1.5]).fun == pytest.approx(fit.log_likelihood, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["name", "matrix", "init", "transitions alone"])
@pytest.mark.matrix(every=2)
def test_forbidden_transitions_stay_zero_and_are_not_counted(how):
    transitions = np.array([[0.9, 0.07, 0.03], [0, 0.9, 0.1], [0, 0, 1]])
    truth = normal_hmm([0.8, 0.1, 0.1], transitions, [4, 0, 8])
    x = truth.sample([40] * 30, seed=1)[0]
    model = lk.HMM(lk.Gaussian(), 3, {"name": "left-to-right", "matrix": transitions > 0}.get(how))
    init = {"init": truth.estimates, "transitions alone": {"transitions": transitions}}.get(how)
    fit = lk.fit(model, x, lengths=[40] * 30, init=init)
    assert ((fit.estimates["transitions"] == 0) == (transitions == 0)).all()
    assert (fit.converged, fit.n_params) == (True, 2 + 3 + 6)
    np.testing.assert_allclose(fit.estimates["means"][:, 0], [4, 0, 8], atol=0.2)


@pytest.mark.slow
def test_the_search_finds_the_order_of_a_cycle():
    transitions = 0.8 * np.eye(6) + 0.2 * np.roll(np.eye(6), 1, axis=1)
    truth = normal_hmm(np.full(6, 1 / 6), transitions, [0, 12, 4, 20, 8, 16])
    x = truth.sample(1500)[0]
    assert lk.fit(lk.HMM(lk.Gaussian(), 6, transitions > 0), x).log_likelihood > truth.log_prob(x)[0]


@pytest.mark.slow
def test_large_data_is_searched_on_a_sample_and_a_rare_state_is_found():
    x = TRUTH.sample(200_000, seed=5)[0]
    x[70_001:70_031] += 40
    fit = lk.fit(lk.HMM(lk.Gaussian(), 3), x)
    assert fit.converged and fit.search.n_rows < 10_000
    np.testing.assert_allclose(fit.estimates["means"][:, 0], [0, 3, x[70_001:70_031].mean()], atol=0.02)
    assert fit.log_prob(x)[0] == pytest.approx(fit.log_likelihood, rel=1e-12)


@pytest.mark.slow
def test_states_may_emit_from_mixtures():
    """Each state's two modes lie on either side of one of the other's, so only the order in time tells them apart."""
    estimates = {
        "initial": [0.5, 0.5],
        "transitions": [[0.95, 0.05], [0.1, 0.9]],
        "mixture.proportions": [[0.5, 0.5], [0.3, 0.7]],
        "mixture.means": np.reshape([0, 10, 5, 15], (2, 2, 1)),
        "mixture.covariances": np.ones((2, 2, 1, 1)),
    }
    truth = lk.from_estimates(lk.HMM(lk.GaussianMixture(2), 2), estimates)
    x, path = truth.sample(1000)
    fit = lk.fit(truth.model, x)
    assert (fit.converged, fit.n_params) == (True, 1 + 2 + 2 + 8)
    assert fit.log_likelihood > truth.log_prob(x)[0]
    assert (fit.predict(x) == path).mean() > 0.98

    parts = np.ravel(estimates["mixture.proportions"])
    flat = normal_hmm(parts / 2, np.kron(estimates["transitions"], np.ones((2, 2))) * parts, [0, 10, 5, 15])
    assert truth.log_prob(x) == pytest.approx(flat.log_prob(x), rel=1e-12)


@pytest.mark.slow
def test_select_ranks_chains_against_mixtures():
    models = [lk.HMM(lk.Gaussian(), k) for k in (1, 2, 3)] + [lk.GaussianMixture(2)]
    choice = lk.select(models, SEQUENCES, criterion=["bic", "cv"], n_starts=4)
    assert choice.ranking[0] == 1
    assert choice.table.loc[1, "cv"] > choice.table.loc[3, "cv"] > choice.table.loc[0, "cv"]
    with pytest.raises(ValueError, match="whole groups or sequences"):
        lk.select(models, X, criterion="cv")


@pytest.mark.slow
def test_all_structures_serve_as_emissions():
    rng = np.random.default_rng(0)
    x = np.c_[X, X + rng.normal(0, 1, X.shape)]
    choice = lk.select([lk.HMM(lk.Gaussian(code), 2) for code in lk.COVARIANCES], x, lengths=LENGTHS, n_starts=2)
    for fit in choice.fits:
        assert (
            fit.converged and lk.from_estimates(fit.model, fit.estimates).n_params == fit.n_params
        )  # it checks the structure
        assert fit.log_likelihood <= choice.fits[-1].log_likelihood + 1e-6


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (X, {"lengths": [100, 100]}, "sum to 200"),
        (X, {"lengths": [300, 0]}, "at least 1"),
        (SEQUENCES, {"lengths": LENGTHS}, "one way only"),
        (X, {"groups": np.r_[np.ones(299), np.nan]}, "group of row 299 is missing"),
        (X, {"groups": [1, 2]}, "each of the 300 rows"),
        (X, {"weights": np.arange(300.0)}, "one weight"),
        (SEQUENCES, {"weights": [1, 2]}, "each of the 7 groups"),
        ([X, X[:0]], {}, "Sequence 1 is empty"),
        ([X, np.c_[X, X]], {}, "Sequence 1 has rows of shape"),
        ([X[:, 0], np.array([1, np.inf, 2])], {}, "sequence 1, row 1, column 0 is inf"),
        ([X[:, 0], np.array([1, np.inf])], {}, "sequence 1, row 1, column 0 is inf"),
        (X, {"init": {"transitions": [[0.5, 0.4], [0, 1]]}}, "sum to 1"),
    ],
)
def test_bad_input_is_named(data, keywords, message):
    with pytest.raises(ValueError, match=message):
        lk.fit(MODEL, data, **keywords)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed": "left_to_right"}, "Did you mean 'left-to-right'"),
        ({"allowed": np.eye(3)}, "2 x 2"),
        ({"allowed": [[1, 1], [0, 0]]}, "state 1 no transition"),
        ({"allowed": "left-to-right", "initial": "stationary"}, "reach every other"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        lk.HMM(lk.Gaussian(), 2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "lengths"), [(1, [3000]), (3, [3000]), (4, [3000]), (1, [1500] * 2), (2, [60] * 100)])
@pytest.mark.matrix(every=2)
def test_left_to_right_finds_unequal_segments_whose_levels_recur(seed, lengths):
    rng = np.random.default_rng(seed)
    cuts = [np.sort(rng.choice(np.arange(1, n // 5), 4, replace=False)) * 5 for n in lengths]
    path = np.concatenate([np.searchsorted(each, np.arange(n), "right") for each, n in zip(cuts, lengths, strict=True)])
    x, model = np.array([0, 4, 0, 8, 4])[path] + rng.normal(size=len(path)), lk.HMM(lk.Gaussian(), 5, "left-to-right")
    best = lk.fit(model, x, lengths=lengths, init=path).log_likelihood
    assert lk.fit(model, x, lengths=lengths).log_likelihood > best - 0.01


@pytest.mark.slow
def test_a_constrained_fit_is_a_start_for_a_free_one(fit):
    ordered = lk.fit(lk.HMM(lk.Gaussian(), 2, "left-to-right"), SEQUENCES, n_starts=2)
    assert lk.fit(MODEL, SEQUENCES, init=ordered).log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-5)
    held = lk.fit(MODEL, SEQUENCES, init={"transitions": ordered.estimates["transitions"]}, n_starts=3)
    assert "zeros of init were held" in held.message and held.search.n_starts == 3


def test_weights_with_an_index_go_by_id(interleaved):
    table = interleaved.assign(w=interleaved["id"].map(ord) - 96)
    by_id = em(MODEL, interleaved, TRUTH, 1, groups="id", weights=table.groupby("id")["w"].first())
    assert_same_estimates(by_id.estimates, em(MODEL, table, TRUTH, 1, groups="id", weights="w").estimates, 1e-12)


def test_a_table_is_never_taken_for_one_sequence_by_mistake(interleaved):
    fit = em(MODEL, interleaved, TRUTH, 1, groups="id")
    with pytest.raises(ValueError, match="fitted with groups='id'"):
        fit.predict(interleaved[["y"]])
    with pytest.raises(ValueError, match="'id' changes at sequence 0, row 1"):
        fit.predict([interleaved[:100], interleaved[100:]])
    assert fit.log_prob([pl.DataFrame({"y": [1, 2]}), pl.DataFrame({"y": [1.5]})]) == pytest.approx(
        fit.log_prob([[1, 2], [1.5]])
    )
