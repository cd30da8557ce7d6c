"""Data that is not in memory gives the answers of data that is."""

import _thread
import gc
import itertools
import json
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, NamedTuple

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from random_intercept import RandomIntercept
from scipy.stats import norm
from support import ROOT, assert_same_estimates, blobs, em
from weibull import Weibull

import latentkit as lk
from latentkit.data.dataset import Dataset
from latentkit.execution import remote
from latentkit.execution.remote import Shipped
from latentkit.fitting.fitter import Fitter
from latentkit.fitting.options import Options
from latentkit.selection.criteria import Candidates
from latentkit.streams import pieces, readers, stream

N = 6000
X, Z = blobs(N, 4, 3, apart=5)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(
    positive=np.exp(X[:, 0] / 6),
    holes=np.where((np.arange(N) % 7 == 0) & (np.arange(N) > 4000), np.nan, X[:, 1]),
    word=np.where(np.arange(N) == 5900, "rare", np.array(["x", "y", "z"])[Z]),
    unit=np.arange(N) // 70,
    w=1.0 + np.arange(N) // 70 % 3,
)


class Case(NamedTuple):
    model: lk.Model
    keywords: dict[str, Any]


CASES = [
    Case(lk.GaussianMixture(3), {"columns": list("abcd"), "weights": "w"}),
    Case(lk.KMeans(3), {"columns": list("abcd")}),
    Case(lk.MixtureOfExperts(lk.LinearRegression(), 2), {"columns": ["a"], "covariates": ["b", "c"]}),
    Case(lk.FactorAnalysis(1), {"columns": list("abcd")}),
    Case(lk.HMM(lk.Gaussian("diag"), 2), {"columns": ["a", "b"], "groups": "unit"}),
    Case(lk.Mixture(lk.Independent({("a", "holes"): lk.Gaussian(), "word": lk.Categorical()}), 2), {}),
    Case(lk.Mixture(Weibull(), 2), {"columns": ["positive"]}),
    Case(RandomIntercept(), {"columns": ["a"], "covariates": ["b"], "groups": "unit"}),
]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.model).__name__)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "CELLS", 2**12)
    monkeypatch.setattr(readers, "CELLS", 2**13)
    monkeypatch.setattr(stream, "SAMPLE_ROWS", (1000, 4200))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "parts").mkdir()
    for i, start in enumerate(range(0, N, 2500)):
        TABLE[start : start + 2500].to_parquet(folder / f"parts/{i}.parquet")
    (folder / "parts/_SUCCESS").touch()
    TABLE.to_csv(folder / "all.csv", index=False)
    np.save(folder / "x.npy", X)
    return folder


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def in_memory(case):
    """A start, and the fit five passes on."""
    start = em(case.model, TABLE, None, 2, n_starts=1, **case.keywords)
    return start, em(case.model, TABLE, start, 5, **case.keywords)


def assert_same(first, second):
    assert_same_estimates(first.estimates, second.estimates, 1e-9)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, rel=1e-9)
    facts = ("n_obs", "n_groups", "n_missing", "n_passes", "n_params", "columns", "alphabets", "groups")
    assert [getattr(first, name) for name in facts] == [getattr(second, name) for name in facts]


@pytest.mark.slow
@cases
@pytest.mark.matrix(every=2)
def test_files_and_batches_agree_with_memory(case, folder):
    start, wanted = in_memory(case)
    for source in (folder / "parts", str(folder / "all.csv"), lambda: (TABLE[i : i + 999] for i in range(0, N, 999))):
        assert_same(em(case.model, source, start, 5, **case.keywords), wanted)
    if not isinstance(case.model, RandomIntercept):
        np.testing.assert_allclose(wanted.log_prob(folder / "parts"), wanted.log_prob(TABLE))
        np.testing.assert_allclose(np.concatenate(list(wanted.batches(folder / "all.csv"))), wanted.predict(TABLE))


@pytest.mark.slow
@cases
@pytest.mark.matrix(every=4)
def test_a_cluster_agrees_with_memory(case, client):
    start, wanted = in_memory(case)
    table = dd.from_pandas(TABLE, npartitions=7)
    assert_same(em(case.model, table, start, 5, **case.keywords), wanted)
    if not isinstance(case.model, RandomIntercept):
        np.testing.assert_allclose(wanted.log_prob(table).compute(), wanted.log_prob(TABLE))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "sandwich"), [(CASES[0], False), (CASES[2], True)], ids=["plain", "sandwich"])
def test_standard_errors_on_files_and_on_a_cluster_agree_with_memory(case, sandwich, folder, cluster):
    given = {"groups": "unit"} if sandwich else {}  # some of which cross the ends of the files
    fit = lk.fit(case.model, folder / "parts", n_starts=1, **case.keywords, **given)
    wanted = fit.standard_errors(TABLE, sandwich=sandwich, **given)
    assert_same_estimates(fit.standard_errors(folder / "parts", sandwich=sandwich, **given), wanted, 1e-5)
    with Client(cluster):
        found = fit.standard_errors(dd.from_pandas(TABLE, npartitions=3), sandwich=sandwich, **given)
    assert_same_estimates(found, wanted, 1e-5)
    with pytest.raises(ValueError, match="bootstrap needs the data in memory"):
        fit.bootstrap(folder / "parts")


@pytest.mark.parametrize("groups", [None, "unit"])
def test_held_out_scores_on_a_stream_hold_out_each_unit_once(groups, folder, monkeypatch):
    """One normal has a closed form, so the score can be worked out from the rows that each fold was fitted to."""
    folds, fitter = [], Candidates.fitter

    def recording(self, model, data):
        folds.append(np.concatenate(data.fold(lambda _, part: [part.x[:, 0].copy()], list.__add__)))
        return fitter(self, model, data)

    monkeypatch.setattr(Candidates, "fitter", recording)
    choice = lk.select([lk.GaussianMixture(1)], folder / "parts", criterion="cv", columns=["a"], groups=groups)
    held_out = np.array([~TABLE["a"].isin(fitted) for fitted in folds[1:]])
    assert (held_out.sum(axis=0) == 1).all() and (np.abs(held_out.mean(axis=1) - 0.2) < 0.05).all()
    assert (pd.Series(held_out.argmax(axis=0)).groupby(TABLE["unit"]).nunique() == 1).all() == bool(groups)
    scores = [norm.logpdf(X[rows, 0], X[~rows, 0].mean(), X[~rows, 0].std()).sum() for rows in held_out]
    assert choice.scores["cv"][0].value == pytest.approx(sum(scores), rel=1e-9)


@pytest.mark.slow
def test_held_out_scores_on_a_cluster_find_the_components(client):
    choice = lk.select([lk.GaussianMixture(k) for k in (1, 3)], da.from_array(X, (2000, 4)), criterion="cv", n_starts=1)
    behind = choice.best.log_likelihood - choice.scores["cv"][1].value
    assert choice.ranking == [1, 0] and 0 < behind < 3 * choice.best.n_params


@cases
def test_a_model_that_is_sent_twice_needs_one_program(case):
    options = Options.of(case.keywords, [case.model])
    sent = Shipped(Fitter(case.model, options.datasets([case.model], TABLE)[0], options).problem.setup).bytes
    assert pickle.loads(sent).skeleton == pickle.loads(sent).skeleton


@pytest.mark.slow
def test_a_memory_map_with_arrays_for_keywords(folder, monkeypatch):
    monkeypatch.setattr(readers, "LARGE", 0)
    mapped, weights = np.load(folder / "x.npy", mmap_mode="r"), TABLE["w"].to_numpy()
    for model, keywords in [
        (lk.GaussianMixture(3), {"weights": weights}),
        (lk.HMM(lk.Gaussian(), 3), {"lengths": [1500, 4000, 500]}),
    ]:
        wanted = em(model, X, Z, 3, **keywords)
        assert_same(em(model, mapped, Z, 3, **keywords), wanted)
    assert_same(em(model, da.from_array(X, (1100, 2)), wanted, 2), em(model, X, wanted, 2))
    with pytest.raises(ValueError, match="weights must cover each of the 6,000 rows"):
        lk.fit(lk.KMeans(2), mapped, weights=np.ones(7000))


@pytest.mark.slow
def test_a_sorted_source_and_a_group_that_the_sample_misses():
    x, labels = blobs(200_000, 2, 3, apart=8)
    x = np.r_[x[np.argsort(labels)], np.random.default_rng(0).normal(60, 1, (30, 2))]
    fit = lk.fit(lk.GaussianMixture(4), lambda: np.array_split(x, 20))
    assert fit.converged and fit.log_likelihood == pytest.approx(
        lk.fit(lk.GaussianMixture(4), x).log_likelihood, abs=0.05
    )
    assert fit.estimates["proportions"][-1] * len(x) == pytest.approx(30)


@pytest.mark.slow
def test_pieces_that_differ_from_one_another(tmp_path):
    table = TABLE[["a", "b", "unit"]].assign(kind=np.where(np.arange(N) % 9, None, np.array(["x", "y", "z"])[Z]))
    table.loc[:1499, ["b", "kind"]] = np.nan
    for name, part in {1: table[:1500], 2: table[1500:3000].astype({"unit": float}), 10: table[3000:]}.items():
        part.to_csv(tmp_path / f"p{name}.csv", index=False)
    model, keywords = lk.HMM(lk.Gaussian("diag"), 3), {"groups": "unit", "labels": "kind"}
    start = em(model, table, None, 2, n_starts=1, **keywords)
    fit = em(model, tmp_path, start, 2, **keywords)
    assert_same(fit, em(model, table, start, 2, **keywords))
    assert fit.classes == ("x", "y", "z") and fit.update(table[:700]).n_obs == N + 700

    buffer, model = np.empty((3000, 1)), lk.Mixture(lk.LinearRegression(), 1)

    def batches():
        for start, names in ((0, ["b", "c"]), (3000, ["c", "b"])):
            buffer[:] = X[start : start + 3000, :1]
            yield {
                "data": pd.DataFrame(buffer, columns=["a"], copy=False),
                "covariates": TABLE[names][start : start + 3000],
            }

    assert lk.fit(model, batches).bic == pytest.approx(lk.fit(model, TABLE[["a"]], covariates=TABLE[["b", "c"]]).bic)


@pytest.mark.slow
def test_a_pass_frees_its_pieces_without_the_collector():
    def alive():
        return sum(type(each) is Dataset for each in gc.get_objects())

    steps = lk.steps(lk.KMeans(2), lambda: np.array_split(X, 20), init={"means": X[:2]}, tol=0)
    next(steps)
    gc.collect(), gc.disable()
    try:
        before, _ = alive(), next(steps)
        assert alive() < before + 10
    finally:
        gc.enable()


def test_faults_are_named(tmp_path):
    model, calls = lk.KMeans(2), []

    def changing():
        calls.append(None)
        yield from (X[:3000], X[3000:] + (len(calls) > 4))

    with pytest.raises(ValueError, match="batch 1 changed between passes"):
        lk.fit(model, changing)
    with pytest.raises(ValueError, match="batch 0 changed between passes"):
        lk.fit(model, lambda rng=np.random.default_rng(0): [rng.permutation(X)])  # noqa: B008
    with pytest.raises(ValueError, match="batch 1 gives an array, and the first gives an array, weights"):
        lk.fit(model, lambda: ({"data": X, "weights": np.ones(N)}, X))
    with pytest.raises(ValueError, match="both as a keyword and by batch 0"):
        lk.fit(model, lambda: [{"data": X, "weights": np.ones(N)}], weights=np.ones(N))
    with pytest.raises(ValueError, match="only once"):
        lk.fit(model, changing())
    with pytest.raises(ValueError, match="3 columns in batch 1"):
        lk.fit(model, lambda: (X, X[:, :3]))
    with pytest.raises(ValueError, match="batch 0 and again, after other groups, in batch 1"):
        lk.fit(lk.HMM(lk.Gaussian(), 2), lambda: (TABLE[:500], TABLE[:500]), columns=["a"], groups="unit")

    for name in "12":
        TABLE[["a", "b"]].to_csv(tmp_path / f"{name}.csv", index=False)
    steps = lk.steps(model, tmp_path, init={"means": X[:2, :2]})
    next(steps)
    with (tmp_path / "2.csv").open("a") as file:
        file.write("1,2\n")
    with pytest.raises(ValueError, match="2.csv changed between passes"):
        list(steps)
    with (tmp_path / "2.csv").open("a") as file:
        file.write("1,oops\n")
    with pytest.raises(ValueError, match="2.csv: Column 'b' holds 'oops' in row 6002"):
        lk.fit(model, tmp_path)


def test_the_cluster_of_the_docs_listens_on_loopback_only(client):
    process = psutil.Process()
    sockets = [each for one in [process, *process.children(recursive=True)] for each in one.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_bad_partition_is_named(client):
    bad = X.copy()
    bad[2500, 1] = np.inf
    with pytest.raises(ValueError, match="partition 2: The value in row 500, column 1 is inf"):
        lk.fit(lk.KMeans(2), da.from_array(bad, (1000, 4)))


@pytest.mark.slow
def test_killing_a_worker_changes_nothing(client):
    weights = da.from_array(TABLE["w"].to_numpy(), 800)
    steps = lk.steps(
        lk.GaussianMixture(3), da.from_array(X, (1000, 4)), weights=weights, init=Z, algorithm=lk.EM(), tol=0
    )
    fits = [next(steps), next(steps)]
    os.kill(min(client.run(os.getpid).values()), 9)
    fits += [next(steps), next(steps)]
    assert_same(fits[-1], em(lk.GaussianMixture(3), X, Z, 4, weights=TABLE["w"]))


@pytest.mark.slow
def test_select_and_run_spread_over_a_client(cluster, tmp_path):
    models, x = [lk.Mixture(Weibull(), k) for k in (1, 2)], TABLE[["positive"]][:300]
    config = {"data": {"file": str(ROOT / "experiments/data/earthquakes.csv")}, "seeds": "0:3", "fit": {"n_starts": 1}}
    config["models"] = {"name": "Mixture", "family": f"{ROOT}/models/weibull.py:Weibull", "n_components": 2}
    alone = lk.select(models, x, n_starts=1), lk.run(config, tmp_path / "alone", report=False)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        choice, run = lk.select(models, x, n_starts=1), lk.run(config, tmp_path / "spread", report=False)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == before + 6
    pd.testing.assert_frame_equal(choice.table, alone[0].table)
    pd.testing.assert_frame_equal(run.table, alone[1].table)
    np.testing.assert_array_equal(choice.best.predict(x), alone[0].best.predict(x))


SWEEP = [lk.GaussianMixture(k, "diag") for k in (1, 2, 3, 4)] * 3


@pytest.mark.slow
def test_a_sweep_waits_for_its_first_worker_and_survives_losing_the_data(monkeypatch, caplog):
    wanted, call, count = lk.select(SWEEP, X[:300], n_starts=1).table, remote.Remote.call, itertools.count(1)

    def removing_the_workers(self, *arguments):
        """Every copy of the data goes, as the only one would that the memory manager had left."""
        if next(count) == 6:
            for pid in client.run(os.getpid).values():
                os.kill(pid, 9)
        return call(self, *arguments)

    monkeypatch.setattr(remote.Remote, "call", removing_the_workers)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        threading.Timer(1, cluster.scale, [2]).start()
        pd.testing.assert_frame_equal(lk.select(SWEEP, X[:300], n_starts=1).table, wanted)
    assert "Waiting for one" in caplog.text


@pytest.mark.slow
def test_a_fault_of_the_cluster_is_never_a_failed_model(client, tmp_path, monkeypatch):
    config = {"data": {"file": str(ROOT / "experiments/data/earthquakes.csv")}, "fit": {"n_starts": 1}}
    config["models"] = {"name": "Mixture", "family": "Poisson", "n_components": [1, 2, 900]}
    submit, faults = client.submit, iter([])

    def flaky(function, *arguments, **keywords):
        if arguments[1:3] == ("fit", 1) and (fault := next(faults, None)):
            raise fault
        return submit(function, *arguments, **keywords)

    monkeypatch.setattr(client, "submit", flaky)
    faults = itertools.repeat(TimeoutError("no answer"))
    with pytest.raises(remote.ClusterError, match="no answer"):
        lk.run(config, tmp_path, report=False)
    faults = iter([TimeoutError("no answer"), ValueError("a garbled message")])
    table = lk.run(config, tmp_path, report=False).table
    assert table["status"].to_dict() == {1: "converged", 0: "converged", 2: "failed"} and table.index[0] == 1
    assert "distinct rows" in table["reason"][2]


def test_an_interrupted_sweep_leaves_no_thread_behind(tmp_path, interruptible):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    config = {"data": {"file": str(ROOT / "experiments/data/earthquakes.csv")}, "seeds": "0:3"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster):

        def submit_and_interrupt(*arguments):
            if next(calls) == 0:
                _thread.interrupt_main()
            return wait(*arguments)

        wait, calls = remote.wait_for_a_worker, itertools.count()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(remote, "wait_for_a_worker", submit_and_interrupt)
            lk.run(config | {"models": {"name": "KMeans", "n_components": "1:3"}}, tmp_path)
        assert not [each for each in threading.enumerate() if each.name.startswith("latentkit-dask")]


@pytest.mark.parametrize("later", [X + 1, X * np.inf])
def test_data_that_changes_stops_a_sweep(later):
    passes = itertools.count()
    with pytest.raises(ValueError, match="^The data .*changed between passes"):
        lk.select(SWEEP[:2], lambda: [later if next(passes) > 4 else X], n_starts=1)


@pytest.mark.slow
def test_the_command_line_joins_a_cluster(client):
    def done():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    client.wait_for_workers(2)
    command = [sys.executable, "-m", "latentkit", "fit", ROOT / "experiments/data/earthquakes.csv", "--json"]
    command += ["--components", "1,2", "--family", "poisson", "--n-starts", "1"]
    environment, before = os.environ | {"JAX_COMPILATION_CACHE_DIR": ""}, done()
    alone, spread = (
        json.loads(subprocess.check_output(command + more, env=environment))
        for more in ([], ["--scheduler", client.scheduler.address])
    )
    assert spread == alone and done() == before + 2


SHARDED = """
import json, jax, sys
sys.path[:0] = ["tests", "models"]
import pandas as pd, latentkit as lk
from latentkit.execution import devices, executor, windows
from test_streams import CASES, TABLE, em
windows.THREADED_SECONDS = 1e-4
if sys.argv[1] == "wide":  # the layout for an accelerator
    executor.accelerated = windows.accelerated = lambda: True
table = pd.concat([TABLE.assign(unit=TABLE["unit"] + 100 * i) for i in range(25)], ignore_index=True)
found, real = [], devices._sum_over_devices
devices._sum_over_devices = lambda *arguments: found.append(len(arguments[1].batch.x)) or real(*arguments)
for case in (CASES[int(i)] for i in sys.argv[2:]):
    start = em(case.model, TABLE, None, 2, n_starts=1, **case.keywords)
    fit = em(case.model, table, start, 3, **case.keywords)
    print(json.dumps([found[-1:], {name: values.tolist() for name, values in fit.estimates.items()}]))
    found.clear()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("plain", [0, 4]),
        ("wide", [0]),
        pytest.param("plain", [1, 2, 3, 7], marks=pytest.mark.study),
        pytest.param("wide", [4], marks=pytest.mark.study),
    ],
)
def test_several_devices_agree_with_one(layout, numbers):
    command = [sys.executable, "-c", SHARDED, layout, *map(str, numbers)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"}, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    table = pd.concat([TABLE.assign(unit=TABLE["unit"] + 100 * i) for i in range(25)], ignore_index=True)
    for number, line in zip(numbers, done.stdout.splitlines(), strict=True):
        (model, keywords), (devices, estimates) = CASES[number], json.loads(line)
        wanted = em(model, table, em(model, TABLE, None, 2, n_starts=1, **keywords), 3, **keywords)
        assert devices == [3] * (not isinstance(model, lk.FactorAnalysis)), model  # which condenses the rows to a few
        assert_same_estimates(wanted.estimates, estimates, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("in_batches", [True, False])
def test_a_killed_fit_resumes_with_the_same_bits(in_batches, tmp_path, monkeypatch):
    x, calls, advance = blobs(20_000, 2, 3, apart=1.5)[0], [], lk.engine.checkpoint.Checkpoint._write
    data, model, path = (lambda: np.array_split(x, 4)) if in_batches else x, lk.GaussianMixture(3), tmp_path / "state"
    monkeypatch.setattr(lk.engine.run, "BURST_SECONDS", 0)
    wanted = lk.fit(model, data)

    def dying(self):
        advance(self)
        self._due = 0
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(lk.engine.checkpoint.Checkpoint, "_write", dying)
    with pytest.raises(KeyboardInterrupt):
        lk.fit(model, data, checkpoint=path)
    fit = lk.fit(model, data, checkpoint=path)
    assert_same_estimates(fit.estimates, wanted.estimates, 0)
    np.testing.assert_array_equal(fit.history, wanted.history)
    calls.clear()
    assert lk.fit(model, data, checkpoint=path).bic == wanted.bic and len(calls) == 1
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        lk.fit(model, x[1:], checkpoint=path)


@pytest.mark.slow
@cases
@pytest.mark.matrix(every=4)
def test_online_em_comes_near_the_exact_fit(case):
    table = TABLE.sort_values("a") if "groups" not in case.keywords else TABLE
    exact = lk.fit(case.model, table, n_starts=2, **case.keywords)
    source = (lambda: (table[i : i + 999] for i in range(0, N, 999))) if "covariates" not in case.keywords else table
    fit = lk.fit(case.model, source, algorithm=lk.OnlineEM(500), n_starts=2, **case.keywords)
    assert fit.converged and fit.n_passes <= 5 and fit.objective > exact.objective - 0.01 * fit.n_obs


@pytest.mark.slow
def test_updates_add_up_to_the_fit_of_all_rows(tmp_path):
    x = blobs(20_000, 3, 3, apart=7)[0] + 1e4
    fit, exact = lk.fit(lk.GaussianMixture(3), x[:500]), lk.fit(lk.GaussianMixture(3), x)
    first, before = fit, fit.log_prob(x).sum()
    for i, batch in enumerate([*np.split(x[500:520], 20), *np.array_split(x[520:], 40)]):
        fit = fit.update(batch)
        if i == 30:
            fit.save(tmp_path / "fit.npz")
            fit = lk.load(tmp_path / "fit.npz")
    assert (fit.n_obs, fit.bic, first.log_prob(x).sum()) == (20_000, None, before)
    assert before + 100 < exact.log_likelihood < fit.log_prob(x).sum() + 3
    for _ in range(60):
        fit = fit.update(x[:2000] + 1, step=0.2)
    np.testing.assert_allclose(fit.estimates["means"], exact.estimates["means"] + 1, atol=0.15)


def test_updates_leave_a_small_group_where_it_is():
    x = np.r_[blobs(200_000, 2, 2)[0], np.random.default_rng(0).normal(60, 1, (30, 2))]
    fit = first = lk.fit(lk.GaussianMixture(3), x)
    for batch in np.split(x[:60_000], 30):
        fit = fit.update(batch)
    for name in ("means", "covariances"):
        np.testing.assert_allclose(fit.estimates[name][2], first.estimates[name][2], atol=30**-0.5 / 2)  # half an error


@pytest.mark.slow
def test_online_em_reads_an_iterator_once():
    x, weights = blobs(200_000, 3, 3)[0], 1.0 + np.arange(200_000) % 2
    batches = ({"data": x[i : i + 20_000], "weights": weights[:20_000]} for i in range(0, len(x), 20_000))
    fit = lk.fit(lk.GaussianMixture(3), batches, algorithm=lk.OnlineEM())
    assert fit.n_obs == 300_000
    assert fit.log_prob(x) @ weights > lk.fit(fit.model, x, weights=weights).log_likelihood - 1


def test_factors_of_an_incomplete_stream_keep_their_diagnostics(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 1)) + rng.normal(size=(600, 4))
    np.save(tmp_path / "x.npy", x := np.where(rng.random(x.shape) < 0.05, np.nan, x))
    ours, theirs = (lk.fit(lk.FactorAnalysis(1), data, n_starts=1).diagnostics for data in (tmp_path / "x.npy", x))
    assert ours["heywood"] == [] and ours["communalities"] == pytest.approx(theirs["communalities"], abs=1e-4)


def test_online_em_keeps_its_search_when_init_places_no_component():
    fit = lk.fit(lk.GaussianMixture(3), X[:600], algorithm=lk.OnlineEM(), init={"proportions": np.ones(3) / 3})
    assert fit.log_likelihood == pytest.approx(lk.fit(lk.GaussianMixture(3), X[:600]).log_likelihood, abs=0.5)


def test_an_update_adds_groups_and_not_rows_to_the_count_of_groups():
    fit = lk.fit(lk.GaussianMixture(3), X[:600], lengths=[30] * 20)
    assert fit.update(X[600:800], lengths=[40] * 5).n_groups == 25
