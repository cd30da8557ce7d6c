"""Experiments: configs, results, resuming and reproducing."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tomli_w
from sklearn.cluster import DBSCAN, AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score, silhouette_samples, silhouette_score
from support import MEASUREMENTS, PENGUINS, ROOT

import latentkit as lk
from latentkit.cli import commands as cli
from latentkit.experiment.loading import load
from latentkit.experiment.plan import Plan
from latentkit.experiment.sweeps import expanded, single
from latentkit.results.matching import adjusted_rand, root_mean_squared_errors

DATA = {"file": "penguins.csv", "columns": MEASUREMENTS, "truth": "species"}
SMALL = {"data": DATA, "models": {"name": "GaussianMixture", "n_components": "2:3"}, "fit": {"n_starts": 1}}
PLUG_IN = """
import os, pathlib, signal
import latentkit as lk
import helper

class Counted(lk.Mixture):
    def __init__(self, n_components, fails=False):
        super().__init__(lk.Gaussian(helper.STRUCTURE), n_components, fails)

    def prepare(self, context):
        if context.summary is None:
            return super().prepare(context)
        log = pathlib.Path(__file__).with_name("fitted.log")
        with log.open("a") as file:
            file.write("x")
        if len(log.read_text()) >= int(os.environ.get("KILL_AT", 99)):
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 / 0 if self.equal_proportions else super().prepare(context)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a config beside the penguins and a plug-in, in a folder that is not the working one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_set_up_jax", lambda: None)
    (project := tmp_path / "project").mkdir()
    shutil.copy(PENGUINS, project)
    (project / "mine.py").write_text(PLUG_IN)
    (project / "helper.py").write_text("STRUCTURE = 'full'\n")

    def config(base=SMALL, **changes):
        (project / "study.toml").write_text(tomli_w.dumps({**base, **changes}))
        return project / "study.toml"

    return config


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_rows_are_those_of_fit_and_of_scikit_learn(write):
    baselines = [{"name": ["AgglomerativeClustering", "Divisive"], "n_clusters": 3}, {"name": "DBSCAN", "eps": 0.6}]
    run = lk.run(write(data={**DATA, "standardise": True}, baselines=baselines, seeds=[4, 5]))
    penguins = pd.read_csv(PENGUINS).dropna(subset=MEASUREMENTS)
    z = (penguins[MEASUREMENTS] - penguins[MEASUREMENTS].mean()) / penguins[MEASUREMENTS].std(ddof=0)
    table = run.table[run.table["seed"] == 5].reset_index().set_index("model")

    fit, row = lk.fit(lk.GaussianMixture(3), z, n_starts=1, seed=5), table.loc["GaussianMixture(3, 'full')"]
    assert (row["rank"], row["bic"]) == (1, pytest.approx(fit.bic))
    assert row["ari"] == pytest.approx(adjusted_rand_score(penguins["species"], fit.predict(z)))
    assert row["silhouette"] == pytest.approx(silhouette_score(z, fit.predict(z)))
    np.testing.assert_array_equal(run.histories.query(f"fit == {row['fit']}")["objective"], run.fit(row["fit"]).history)
    with pytest.raises(ValueError, match="no column 'z\\(bill_length_mm\\)'"):
        run.fit(row["fit"]).predict(penguins)

    ward, dense = AgglomerativeClustering(3).fit_predict(z), DBSCAN(0.6).fit_predict(z)
    assert table["ari"]["AgglomerativeClustering(n_clusters=3)"] == pytest.approx(
        adjusted_rand_score(penguins["species"], ward)
    )
    row, placed = table.loc["DBSCAN(eps=0.6)"], dense >= 0
    assert row["noise"] == pytest.approx(1 - placed.mean()) and row["noise"] > 0.01
    assert row["silhouette"] == pytest.approx(silhouette_samples(z[placed], dense[placed]).sum() / len(z))
    assert table["ari"]["Divisive(n_clusters=3)"] > 0.8

    page = run.report.read_text()
    assert (
        page.count("data:image/png") == 3
        and "could not be drawn" not in page
        and "http" not in page.replace("http-equiv", "")[:2000]
    )
    assert run.folder.as_posix() == "runs/study" and str(ROOT) not in page
    assert lk.reproduce(run.folder)


def test_weights_are_repeats_in_the_adjusted_rand_index():
    ours, truth, weights = np.random.default_rng(0).integers([0, 0, 1], 4, (60, 3)).T
    expected = adjusted_rand_score(np.repeat(truth, weights), np.repeat(ours, weights))
    assert adjusted_rand(ours, truth, weights) == pytest.approx(expected)


@pytest.mark.slow
def test_a_simulation_reports_errors_after_matching_labels(write):
    estimates = {"proportions": [0.2, 0.3, 0.5], "means": [[0.0], [20.0], [10.0]], "covariances": [[[1.0]]] * 3}
    simulate = {"model": {"name": "GaussianMixture", "n_components": 3}, "estimates": estimates, "n": [200, 2000]}
    table = lk.run(write(data={"simulate": simulate}, seeds="0:3", fit={}), report=False).table
    right = table[table["n_components"] == 3]
    assert (right["rank"] == 1).all() and (right["ari"] == 1).all() and right["bic"].is_unique
    errors = right.groupby("data.simulate.n")["error.means"].mean()
    assert 0 < errors[2000] < 0.07 < errors[200] < 0.25
    assert table[table["n_components"] == 2]["error.means"].isna().all()


def test_loadings_are_compared_whatever_their_rotation():
    rng = np.random.default_rng(0)
    loadings, turn = rng.normal(size=(6, 2)), np.linalg.qr(rng.normal(size=(2, 2)))[0]
    truth = lk.from_estimates(lk.FactorAnalysis(2), {"loadings": loadings, "noise": np.ones(6)})
    assert root_mean_squared_errors(truth.model, {"loadings": loadings @ turn}, truth)["loadings"] < 1e-14


def test_sweeps():
    spec = {"a": [1, "3:4"], "b": {"name": "G", "c": ["x", "default"]}, "uses": ["p", "q"], "d": {"value": [1, 2]}}
    found = expanded(spec, "")
    assert [(each["a"], each["b"].get("c")) for each in found] == [(a, c) for a in (1, 3, 4) for c in ("x", None)]
    assert all(each["uses"] == ["p", "q"] and each["d"] == [1, 2] for each in found)
    assert expanded({"uses": {"sweep": [["p"], ["p", "q"]]}}, "") == [{"uses": ["p"]}, {"uses": ["p", "q"]}]
    for each in [*found, {"groups": "1:2", "weights": "default", "e": {"sweep": 1}, "f": []}]:
        assert expanded(single(each), "") == [each]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "unknown key 'seed'. Did you mean 'seeds'"),
        ({"data": {"fiel": "x"}}, "'data.fiel'. Did you mean 'file'"),
        ({"data": {**DATA, "seeds": 3}}, "belongs in the top"),
        ({"data": {**DATA, "columns": ["bill_lenght_mm"]}}, "Did you mean 'bill_length_mm'"),
        ({"data": {**DATA, "truth": "specis"}}, "Did you mean 'species'"),
        ({"data": {"simulate": {"n": 4, "estimates": {}}}}, "needs the key 'data.simulate.model'"),
        ({"data": {}}, "either data.file or data.simulate"),
        ({"fit": {"n_starts": "many"}}, "fit.n_starts should be of type integer, got 'many'"),
        ({"fit": {"n_starts": 0}}, "fit: n_starts must be"),
        ({"fit": {"dtype": "float23"}}, "fit.dtype.*Did you mean 'float32'"),
        ({"fit": {"algorithm": "squarem"}}, "fit.algorithm.*Did you mean 'Squarem'"),
        ({"fit": {"algorithm": 3}}, "fit.algorithm should be"),
        ({"criteria": "bci"}, "criteria='bci'.*Did you mean 'bic'"),
        ({"models": {"name": "GausianMixture"}}, "Did you mean 'GaussianMixture'"),
        ({"models": {"name": "KMeans", "components": 2}}, "no key 'components'. Did you mean 'n_components'"),
        ({"models": {"name": "KMeans"}}, "needs the key 'n_components'"),
        ({"models": {"name": "HMM", "n_components": 2, "family": "Poison"}}, "models.family.*Did you mean 'Poisson'"),
        ({"models": {"name": "GaussianMixture", "n_components": 2, "covariance": "ful"}}, "Did you mean 'full'"),
        ({"models": {"name": "mine.py:Count", "n_components": 2}}, "Did you mean 'Counted'"),
        ({"models": {"name": "KMeans", "n_components": "1:999"}, "seeds": "0:999"}, "past the limit of 100,000"),
        ({"seeds": "0-9"}, 'Write a range as "0:9"'),
        ({"fit": {"fixed": {"mean": 0}}}, "Did you mean 'means'"),
        ({"fit": {"prior": {"row": 1}}}, "Did you mean 'rows'"),
        ({"data": {**DATA, "columns": [["a"], ["b"]]}}, "sweep"),
        ({"data": {**DATA, "truth": "default"}}, "no column 'default'"),
        ({"seeds": "0:99999999999"}, "past the limit"),
        ({"baselines": {"name": "DBSCAN", "epsilon": 1}}, "no key 'epsilon'"),
        ({"baselines": {"name": "DBSCAN", "eps": -1}}, "'eps' parameter"),
        ({"baselines": "Agglomerative"}, "Did you mean 'AgglomerativeClustering'"),
    ],
)
def test_a_bad_config_is_refused_before_any_work(write, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        lk.run(write(**changes))
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_and_one_failure_ends_nothing(write, tmp_path, monkeypatch):
    config = write(models={"name": "mine.py:Counted", "n_components": 2, "fails": [False, True]}, seeds="0:3")
    whole, log = lk.run(config, "whole", report=False), config.with_name("fitted.log")
    assert whole.table["status"].tolist() == ["converged", "failed"] * 4
    assert "ZeroDivisionError" in whole.table["reason"][1] and set(whole.manifest["plug_ins"]) == {
        "mine.py",
        "helper.py",
    }

    log.unlink()
    monkeypatch.setenv("KILL_AT", "5")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (
        subprocess.run([sys.executable, "-m", "latentkit", "run", config, "--out", "cut"]).returncode == -signal.SIGKILL
    )
    monkeypatch.delenv("KILL_AT")
    with pytest.raises(ValueError, match="not finished"):
        lk.open_run("cut")
    log.unlink()
    resumed = lk.run(config, "cut")
    assert len(log.read_text()) == 4  # two of the four seeds were finished
    for name in ("results.csv", "histories.csv"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()

    config.with_name("helper.py").write_text("STRUCTURE = 'diag'  # changed\n")
    assert "helper.py has changed" in str(lk.reproduce("whole"))
    with pytest.raises(ValueError, match="helper.py has changed"):
        lk.run(config, "whole")
    assert lk.run(config, "whole", overwrite=True, report=False).table["n_params"][0] == 17


def test_changes_are_never_mixed_and_nothing_is_overwritten(write, tmp_path):
    config = write()
    folder = lk.run(config, report=False).folder
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    lk.run(config, report=False)
    lk.run(folder / "config.toml", folder, report=False)
    lk.run(write(title="Another title"), report=False)
    with pytest.raises(ValueError, match="fit.n_starts was 1 and is 2"):
        lk.run(write(fit={"n_starts": 2}))
    with pytest.raises(ValueError, match="is an input"):
        lk.run(folder / "config.toml", folder, overwrite=True)
    with config.with_name("penguins.csv").open("a") as file:
        file.write("Adelie,Dream,40,18,190,3700,male,2009\n")
    with pytest.raises(ValueError, match="penguins.csv has changed"):
        lk.run(write())
    assert contents(folder) == before

    with pytest.raises(ValueError, match="Every fit failed, so the run in runs/study is kept"):
        lk.run(write(models={"name": "GaussianMixture", "n_components": 900}), overwrite=True, report=False)
    assert lk.open_run(folder).fit(1).converged

    lk.run(write(models={"name": "GaussianMixture", "n_components": 2}), overwrite=True, report=False)
    assert [path.name for path in (folder / "fits").iterdir()] == ["00000.npz"] and (folder / "notes.txt").exists()
    (tmp_path / "results.csv").write_text("someone's own")
    with pytest.raises(ValueError, match="results.csv exists"):
        lk.run(config, tmp_path, overwrite=True)


def test_reproduce_says_what_differs(write, tmp_path, capsys):
    folder = lk.run(write(), report=False).folder
    cli.app(["reproduce", str(folder)], result_action="return_value")
    assert "identical" in capsys.readouterr().out

    def nudge(factor):
        table = pd.read_csv(folder / "results.csv", dtype=str)
        table.loc[0, "bic"] = repr(float(table["bic"][0]) * factor)
        table.to_csv(folder / "results.csv", index=False)

    nudge(1 + 1e-12)
    with pytest.raises(SystemExit, match="1"):
        cli.app(["reproduce", str(folder)], result_action="return_value")
    assert "GaussianMixture(3, 'full'): bic was" in capsys.readouterr().out

    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"platform": manifest["platform"] | {"host": "other"}}))
    assert "within a relative tolerance of 1e-06" in str(lk.reproduce(folder))
    shutil.move(tmp_path / "project", tmp_path / "moved")
    assert "penguins.csv is missing" in str(lk.reproduce(folder)) and lk.reproduce(folder, root="moved")
    nudge(1 + 1e-5)
    shutil.copy(folder / "fits/00000.npz", folder / "fits/00001.npz")
    found = lk.reproduce(folder, root="moved").differences
    assert "bic was" in found[0] and "00001.npz: proportions" in found[1]

    (folder / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(ValueError, match="format 99.*up to 1"):
        lk.open_run(folder)


@pytest.mark.slow
def test_a_stored_run_opens_and_reproduces():
    run = lk.open_run(ROOT / "tests/saved/run_1")
    assert run.fit(run.table.index[0]).bic == run.table["bic"].iloc[0] == pytest.approx(700.98, abs=0.01)
    assert lk.reproduce(run.folder)


def test_users_text_stays_text(write):
    names = ["<script>alert(1)</script>", "$a_{$ =1+1"]
    config = write(data={"file": "odd.csv", "name": "=cmd|'/c calc'!A0"}, title="{{ 7 * 7 }}</title>")
    pd.read_csv(PENGUINS)[MEASUREMENTS[:2]].set_axis(names, axis=1).to_csv(config.with_name("odd.csv"), index=False)
    run = lk.run(config)
    page = run.report.read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "{{ 7 * 7 }}&lt;" in page
    assert "could not be drawn" not in page and "<script" not in run.fit(0)._repr_html_()
    assert set(pd.read_csv(run.folder / "results.csv")["data"]) == {"'=cmd|'/c calc'!A0"}
    assert set(run.table["data"]) == {"=cmd|'/c calc'!A0"}


def test_a_run_compiles_no_program_twice(write, compilations):
    lk.run(write(), report=False)
    compilations.clear()
    models = {"name": "GaussianMixture", "n_components": "2:3", "covariance": ["VEE", "EVV", "full"]}
    lk.run(write(seeds="0:4", models=models), "more", report=False)
    assert not compilations


def test_the_folder_of_fit_is_a_run(write):
    arguments = [
        "fit",
        PENGUINS,
        "--columns",
        *MEASUREMENTS,
        "--components",
        "1:4",
        "--covariance",
        "full",
        "--out",
        "o",
    ]
    cli.app(list(map(str, arguments)), result_action="return_value")
    run = lk.open_run("o")
    assert run.fit(run.table.index[0]).bic == lk.load("o/model.npz").bic and run.report.exists() and lk.reproduce("o")
    run.fit(run.table.index[-1]).save("o/model.npz")
    assert "model.npz is not the run's best fit" in str(lk.reproduce("o"))


def test_means_over_seeds_neither_mix_namesakes_nor_reward_gaps(write):
    for name, rule in {"a": "x[:, 0] > 44", "b": "(x[:, 3] > 4600) * (self.random_state == 0)"}.items():
        code = f"class C:\n    random_state = None\n    def fit_predict(self, x): return 1 * ({rule})"
        write().with_name(f"{name}.py").write_text(code)
    means = lk.run(write({"data": DATA}, baselines=["b.py:C", "a.py:C"], seeds="0:2"), report=False).over_seeds
    assert means["model"].tolist() == ["a.py:C()", "b.py:C()"] and means["ranked"].tolist() == [3, 1]
    assert means["silhouette"].is_monotonic_increasing


def test_the_choices_of_an_input_are_not_swept():
    assert expanded({"simulate": {"inputs": {"x": {"a": [2, 5]}}}}, "data") == [
        {"simulate": {"inputs": {"x": {"a": [2, 5]}}}}
    ]


def test_help_does_not_import_jax():
    code = "import sys; from latentkit.cli.commands import app; app(['--help'], result_action='return_value'); "
    subprocess.run([sys.executable, "-c", code + "assert 'jax' not in sys.modules"], check=True, capture_output=True)


@pytest.mark.parametrize("config", sorted((ROOT / "experiments").glob("*.toml")), ids=lambda path: path.stem)
def test_the_shipped_configs_are_valid(config):
    plan = Plan(load(config))
    plan.check()
    assert Plan(load(plan.config.written(), config.parent)).config == plan.config
