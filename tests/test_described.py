"""What follows from a description of the estimates, for models and latent structures of one's own."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import latentkit as lk
from latentkit.extend import (
    COLUMN,
    COMPONENT,
    Chain,
    Interval,
    Ordered,
    Param,
    Positive,
    PositiveDefinite,
    Simplex,
    Stored,
)

Y = np.random.default_rng(0).normal(3, 2, 200)


class Normal(lk.Model):
    constraints = {"variance": "positive"}  # noqa: RUF012

    def init(self, key, batch):
        return {"mean": batch.x[0, 0], "variance": batch.x.var()}

    def e_step(self, params, batch):
        x, w = batch.x[:, 0], batch.weights
        return (w.sum(), w @ x, w @ x**2), w @ jax.scipy.stats.norm.logpdf(x, params["mean"], params["variance"] ** 0.5)

    def m_step(self, params, stats):
        n, first, second = stats
        return {"mean": first / n, "variance": second / n - (first / n) ** 2}


def test_constraints_give_a_model_its_count_its_checks_and_fixed_values(tmp_path):
    assert lk.fit(Normal(), Y).n_params == 2
    fit = lk.fit(Normal(), Y, fixed={"mean": 1})  # overwriting the mean after the M-step would give Y.var()
    assert (fit.n_params, fit.estimates["mean"]) == (1, 1) and fit.converged
    assert fit.estimates["variance"] == pytest.approx(np.mean((Y - 1) ** 2), rel=1e-6)
    fit.save(tmp_path / "fit.npz")
    assert lk.load(tmp_path / "fit.npz", model=Normal()).bic == fit.bic
    with pytest.raises(ValueError, match="fixed variance must be positive, got -1"):
        lk.fit(Normal(), Y, fixed={"variance": -1})
    with pytest.raises(ValueError, match="variance must be positive, got 0"):
        lk.from_estimates(Normal(), {"mean": 0, "variance": 0}, columns=1)


@pytest.mark.slow
def test_a_fixed_value_has_no_error_and_the_others_allow_for_it():
    fit = lk.fit(Normal(), Y, fixed={"mean": 1})
    errors = fit.standard_errors(Y)
    assert errors["mean"] == 0 and errors["variance"] == pytest.approx(fit.estimates["variance"] * 0.1, rel=1e-4)


def test_a_misspelt_description_is_refused():
    class Misspelt(Normal):
        constraints = {"varience": "positive"}  # noqa: RUF012

    with pytest.raises(ValueError, match="'varience'.*Did you mean 'variance'"):
        lk.fit(Misspelt(), Y)


def test_hold_and_impose_of_ones_own():
    class Held(Normal):
        constraints = None
        mean: float | None = None

        def hold(self, fixed):
            return Held(float(fixed["mean"]))

        def impose(self, params):
            return params if self.mean is None else {**params, "mean": jnp.asarray(self.mean)}

        def m_step(self, params, stats):
            n, first, second = stats
            return self.impose({**params, "variance": second / n - 2 * self.mean * first / n + self.mean**2})

    assert lk.fit(Held(), Y, fixed={"mean": 1}).estimates["variance"] == pytest.approx(np.mean((Y - 1) ** 2))


def test_a_family_that_breaks_its_promise_to_hold_is_refused():
    class Forgetful(lk.Family):
        def parameters(self):
            return {"means": Param((COMPONENT, COLUMN), fixable=True)}

        def init(self, batch, n_components):
            return {"means": np.zeros((n_components, 1))}

        def log_prob(self, params, batch):
            return -((batch.x.T - params["means"]) ** 2) / 2

        def statistics(self, params, batch, resp):
            return resp.sum(axis=1, keepdims=True), resp @ batch.x

        def m_step(self, params, stats):
            return {"means": stats[1] / stats[0]}

    with pytest.raises(ValueError, match="does not keep the fixed means"):
        lk.fit(lk.Mixture(Forgetful(), 1), Y, fixed={"means": 0})


@pytest.mark.parametrize(
    ("constraint", "shape", "n_free"),
    [
        (Positive(), (2, 3), 6),
        (Interval(-1, 4), (3,), 3),
        (Simplex(), (2, 4), 6),
        (Ordered(), (2, 3), 6),
        (PositiveDefinite(), (2, 3, 3), 12),
    ],
)
def test_free_numbers_cover_a_constraint_once(constraint, shape, n_free, rng):
    assert constraint.n_free(shape, None) == n_free
    values = constraint.from_free(free := rng.normal(size=n_free), shape)
    constraint.check("values", values)
    np.testing.assert_allclose(constraint.to_free(values), free)


@pytest.mark.parametrize("algorithm", [lk.OnlineEM(), lk.HardEM(), lk.StochasticEM(), lk.AnnealedEM()], ids=repr)
def test_solve_refuses_an_algorithm_that_it_would_ignore(algorithm):
    with pytest.raises(ValueError, match=type(algorithm).__name__):
        lk.solve(Normal(), {"mean": 0.0, "variance": 1.0}, Y[:, None], algorithm=algorithm)


@pytest.mark.slow
def test_forward_backward_and_viterbi_equal_enumeration(rng):
    with np.errstate(divide="ignore"):
        transitions = np.log([[0.6, 0.4, 0], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]])
    initial, emissions, groups = np.log([0.5, 0.3, 0.2]), rng.normal(size=(9, 3)), np.repeat([7, 2], [5, 4])
    with jax.enable_x64(True):
        found, path = (jax.jit(f)(initial, transitions, emissions, groups) for f in (lk.forward_backward, lk.viterbi))
    total, counts, starts = 0, np.zeros((3, 3)), np.zeros(3)
    for group in (7, 2):
        paths, logs = chains.all_paths((initial, transitions, emissions[groups == group]))
        probabilities, states = np.exp(logs - logsumexp(logs)), np.eye(3)[paths]
        np.testing.assert_allclose(np.asarray(found.posterior)[groups == group], np.tensordot(probabilities, states, 1))
        np.testing.assert_array_equal(np.asarray(path)[groups == group], paths[logs.argmax()])
        total, starts = total + logsumexp(logs), starts + probabilities @ states[:, 0]
        counts += np.einsum("p,pti,ptj->ij", probabilities, states[:, :-1], states[:, 1:])
    assert float(found.log_likelihood) == pytest.approx(total, abs=1e-12)
    np.testing.assert_allclose(np.c_[found.transition_counts, found.start_counts], np.c_[counts, starts], atol=1e-12)


class Symmetric(Chain):
    """Two states that are left with one probability."""

    classes = False

    def parameters(self):
        return {"switch": Param((), Interval())}

    def init(self, capacity):
        return {"switch": np.array(0.3)}

    def log_initial(self, params):
        return jnp.log(jnp.full(2, 0.5))

    def log_transitions(self, params, rows):
        return jnp.log(jnp.where(np.eye(2), 1 - params["switch"], params["switch"]))

    def log_weights(self, params, batch):
        return self.log_initial(params)[:, None]

    def statistics(self, params, batch, marginals):
        return marginals.joint.transitions

    def m_step(self, params, stats):
        return {"switch": 1 - jnp.trace(stats) / stats.sum()}

    def proportions(self, params):
        return np.full(2, 0.5)


@pytest.mark.slow
def test_a_chain_of_ones_own_finds_the_maximum_of_the_textbook_likelihood(rng):
    x = rng.poisson(np.where(np.cumsum(rng.random(300) < 0.1) % 2, 7, 2))

    def log_likelihood(switch, *rates):
        transitions = np.log(np.where(np.eye(2), 1 - switch, switch))
        return chains.textbook((np.log([0.5, 0.5]), transitions, stats.poisson.logpmf(x[:, None], rates)))[0]

    fit = lk.fit(lk.LatentVariableModel(Symmetric(2), lk.Poisson()), x)
    best = np.r_[fit.estimates["switch"], fit.estimates["rates"][:, 0]]
    assert fit.n_params == 3 and fit.log_likelihood == pytest.approx(log_likelihood(*best), abs=1e-8)
    assert all(log_likelihood(*best + step) < fit.log_likelihood for step in 1e-3 * np.r_[np.eye(3), -np.eye(3)])
    assert np.diff(fit.sample(20_000)[1]).astype(bool).mean() == pytest.approx(best[0], abs=0.01)
    first, second = fit.forecast(x, 2).states
    np.testing.assert_allclose(second, first * (1 - best[0]) + first[::-1] * best[0])


@pytest.mark.parametrize(
    "latent",
    [lk.Proportions(2), lk.MarkovChain(2, "left-to-right"), lk.GatedProportions(2), lk.GatedMarkovChain(2)],
    ids=repr,
)
def test_a_composed_model_is_saved_whole(latent, tmp_path):
    known = {"proportions": [0.4, 0.6], "initial": [1, 0], "transitions": [[0.9, 0.1], [0, 1]], "rates": [[1], [5]]}
    gate = np.array([[0, 0], [1, 2]])
    known["gate"] = [gate, -gate] if latent.units is lk.Units.SEQUENCES else gate
    model = lk.LatentVariableModel(latent, lk.Poisson())
    fit = lk.from_estimates(model, {name: known[name] for name in model.parameters()})
    fit.save(tmp_path / "fit.npz")
    assert repr(lk.load(tmp_path / "fit.npz")) == repr(fit) and fit.name == repr(model)


def test_some_estimates_may_be_stored_in_another_form():
    class InLogs(Normal):
        def parameters(self):
            return {
                "mean": Param(fixable=True),
                "variance": Param((), Positive(), stored=Stored("log", jnp.exp, jnp.log)),
            }

        def init(self, key, batch):
            return {"mean": batch.x[0, 0], "log": jnp.zeros(())}

        def e_step(self, params, batch):
            return super().e_step({"mean": params["mean"], "variance": jnp.exp(params["log"])}, batch)

        def m_step(self, params, stats):
            n, first, second = stats
            mean = self.impose({**params, "mean": first / n})["mean"]
            return {"mean": mean, "log": jnp.log(second / n - 2 * mean * first / n + mean**2)}

    fit = lk.fit(InLogs(), Y, fixed={"mean": 1})
    assert dict(fit.estimates) == pytest.approx({"mean": 1, "variance": np.mean((Y - 1) ** 2)}, rel=1e-12)
    assert fit.n_params == 1 and fit.params["log"] == pytest.approx(np.log(fit.estimates["variance"]), rel=1e-12)


def test_fields_of_ones_own_keep_their_places_or_are_refused_by_name():
    class Mine(lk.Model):
        init, e_step, m_step = Normal.init, Normal.e_step, Normal.m_step
        first: float
        constraints: tuple
        fixed: float | None = None

    model = Mine(3.0, (1, 2))
    assert (model.first, model.constraints, model.fixed) == (3.0, (1, 2), None) and lk.fit(model, Y).converged
    with pytest.raises(TypeError, match="field 'metric' of Hiding hides the method"):

        class Hiding(Normal):
            metric: str = "cosine"


def test_a_step_that_a_mixin_replaces_must_opt_in_again():
    class Careless:
        def statistics(self, params, batch, resp):
            return resp.sum(axis=1, keepdims=True), resp @ batch.x

    class Counts(Careless, lk.Poisson):
        pass

    with pytest.raises(ValueError, match="does not support missing cells"):
        lk.fit(lk.Mixture(Counts(), 1), [[1, 2], [3, np.nan]])


class Spread(lk.Model):
    """Counts over a separate total, and a matrix that is symmetric only because its statistics are."""

    constraints = {"p": "simplex", "covariance": "positive definite"}  # noqa: RUF012

    def init(self, key, batch):
        return {"p": jnp.ones(3) / 3, "covariance": jnp.eye(2)}

    def e_step(self, params, batch):
        counts, x, w = batch.weights @ batch.x[:, :3], batch.x[:, 3:], batch.weights
        normal = jax.scipy.stats.multivariate_normal.logpdf(x, jnp.zeros((1, 2)), params["covariance"][None])
        return (w.sum(), counts, x.T @ (w[:, None] * x)), counts @ jnp.log(params["p"]) + w @ normal

    def m_step(self, params, stats):
        return {"p": stats[1] / stats[0], "covariance": stats[2] / stats[0]}


class Multinomial(lk.Distribution):
    constraints = {"p": "simplex"}  # noqa: RUF012

    def log_prob(self, params, x):
        return x @ jnp.log(params["p"])

    def statistics(self, x):
        return x

    def from_mean(self, mean):
        return {"p": mean}


@pytest.mark.slow
def test_standard_errors_keep_to_the_declared_constraints(rng):
    class Undeclared(Spread):
        constraints = None

    x = np.c_[rng.multinomial(1, [0.2, 0.3, 0.5], 400), rng.normal(size=(400, 2)) @ [[1, 0.5], [0, 1]]]
    fit = lk.fit(Spread(), x)
    errors, p, covariance = fit.standard_errors(x), fit.estimates["p"], fit.estimates["covariance"]
    np.testing.assert_allclose(errors["p"], np.sqrt(p * (1 - p) / 400), rtol=1e-5)
    wishart = covariance**2 + np.outer(np.diag(covariance), np.diag(covariance))
    np.testing.assert_allclose(errors["covariance"], np.sqrt(wishart / 400), rtol=1e-5)
    found = lk.fit(lk.Mixture(Multinomial(), 1), x[:, :3]).standard_errors(x[:, :3])
    np.testing.assert_allclose(found["p"][0], errors["p"], rtol=1e-5)
    with pytest.raises(ValueError, match="Declare its constraints"):
        lk.fit(Undeclared(), x).standard_errors(x)
    with pytest.raises(ValueError, match="fixed p lies on a boundary"):
        lk.fit(Spread(), x, fixed={"p": [0, np.nan, np.nan]})


def test_components_are_reordered_along_every_described_axis():
    class Described(Symmetric):
        def parameters(self):
            return {"rate": Param(()), "matrix": Param((COMPONENT, COMPONENT), stored=Stored("logs", np.exp, np.log))}

    params = {"rate": np.array(0.5), "logs": np.arange(9).reshape(3, 3), "other": np.arange(3)}
    taken = jax.tree.map(np.ndarray.tolist, Described(2).take(params, np.array([2, 0])))
    assert taken == {"rate": 0.5, "logs": [[8, 6], [2, 0]], "other": [2, 0]}


def test_an_axis_may_be_labelled_by_a_list():
    class Labelled(Spread):
        def parameters(self):
            return {"p": Param((lk.extend.Axis(labels=["low", "middle", "high"]),))}

    fit = lk.from_estimates(Labelled(), {"p": [0.2, 0.3, 0.5], "covariance": np.eye(2)}, columns=5)
    assert fit.table().query("parameter == 'p'")["column"].tolist() == ["low", "middle", "high"]


@pytest.mark.slow
def test_the_recursions_tell_any_ids_apart_and_mark_what_has_no_answer(rng):
    chain, emissions = (np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]])), rng.normal(size=(4, 2))
    wanted = sum(chains.textbook((*chain, half))[0] for half in np.split(emissions, 2))
    for ids in (["a", "b"], [20240101.0, 20240100.0], [0, 2**32]):
        assert lk.forward_backward(*chain, emissions, np.repeat(ids, 2)).log_likelihood == pytest.approx(wanted, 1e-5)
    for value in (-np.inf, np.nan):
        emissions[1] = value
        found = lk.forward_backward(*chain, emissions)
        np.testing.assert_array_equal(found.log_likelihood, value)
        assert np.isnan(found.posterior).all() and (lk.viterbi(*chain, emissions) == -1).all()
