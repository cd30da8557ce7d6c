"""No file is lost, what one command writes the others read, and a model cannot drift from its estimates."""

import copy
import io
import itertools
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from support import ROOT

import latentkit as lk
from latentkit._util.writing import write_csv
from latentkit.experiment import store
from latentkit.experiment.manifest import fingerprint, settings

CLEAN = "h,w\n1.5,60\n1.8,81\n1.7,72\n1.6,75\n"
ONE = "--components", "1", "--covariance", "diag"
CONFIG = {"data": {"file": "data.csv"}, "models": {"name": "GaussianMixture", "n_components": 1, "covariance": "diag"}}
ESTIMATES = {"proportions": [1.0], "means": [[1.25, 70.5]], "covariances": [np.eye(2)]}
KNOWN = lk.from_estimates(lk.GaussianMixture(1, "diag"), ESTIMATES, columns=["h", "w"])


@pytest.fixture
def study(run):
    """Runs a small experiment into the folder r."""
    Path("data.csv").write_text(CLEAN)
    return lambda overwrite=True, report=False, **changes: lk.run(
        CONFIG | changes, "r", overwrite=overwrite, report=report
    )


def mine(name):
    (path := Path("r", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_a_run_spares_what_it_did_not_write(study):
    names = "predictions.csv", "model.npz", "report.html", "fits/7.npz", "fits/00007.npy", ".work/notes", ".lock"
    files = [mine(name) for name in (*names, ".next/build")]
    study(overwrite=False, seeds=[0, 1])
    assert len(study().table) == 1 and not Path("r/fits/00001.npz").exists()
    assert all(path.read_text() == "mine" for path in files) and lk.reproduce("r")
    for changes, name in [({"report": True}, "report.html"), ({"seeds": "0:7"}, "00007.npy")]:
        with pytest.raises(ValueError, match=f"{name} exists, and no run wrote it"):
            study(**changes)


@pytest.mark.parametrize("name", ["results.csv", "config.toml", "fits/00000.npz"])
def test_a_file_that_was_changed_since_is_not_replaced(study, name):
    study()
    path = mine(name)
    with pytest.raises(ValueError, match=f"{name} exists"):
        study(seeds=1)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("name", ["results.csv", "predictions.csv", "fits/00000.npz"])
@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_failed_run_claims_nothing_that_comes_later(run, name, options):
    with pytest.raises(ValueError, match="No candidate could be fitted"):
        run("fit", "data.csv", "--model", "kmeans", "--components", 400, "--out", "r", file=CLEAN)
    path = mine(name)
    with pytest.raises(ValueError, match=f"{name} exists"):
        run("fit", "data.csv", *ONE, "--out", "r", *options)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("step", range(7))
def test_a_replacement_that_is_interrupted_is_finished_by_the_same_command(study, monkeypatch, step):
    study(seeds="0:3")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", interrupted(shutil.copyfile, step))
        study(seeds="5:7")
    assert study(seeds="5:7").table["seed"].tolist() == [5, 6, 7] and lk.reproduce("r")
    assert sorted(os.listdir("r/fits")) == ["00000.npz", "00001.npz", "00002.npz"] and not list(Path("r").glob(".*/"))


def interrupted(function, step):
    count = itertools.count()

    def call(*arguments, **keywords):
        if next(count) == step:
            raise KeyboardInterrupt
        return function(*arguments, **keywords)

    return call


def test_an_interrupted_run_owns_only_the_fits_that_it_wrote(study, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "save", interrupted(store.save, 2))
        study(seeds="0:3")
    for name in ("fits/00003.npz", "fits/00001.npz"):
        path = mine(name)
        for overwrite in (False, True):
            with pytest.raises(ValueError, match=f"{name} exists"):
                study(overwrite, seeds="0:3")
        path.unlink()
    Path("r/fits/00000.npz").write_bytes(Path("r/fits/00000.npz").read_bytes()[:99])  # as after a power cut
    Path("r/.work/trial-0.json").write_text("")
    assert study(False, seeds="0:3").fit(0).converged


@pytest.mark.slow
def test_a_runs_own_file_is_not_replaced_while_it_is_an_input(run):
    run("fit", "data.csv", *ONE, "--out", "r", file=CLEAN)
    before = Path("r/predictions.csv").read_text()
    Path("link.csv").symlink_to("r/predictions.csv")
    for file in ("r/predictions.csv", "link.csv"):
        with pytest.raises(ValueError, match="is an input"):
            run("fit", file, *ONE, "--columns", "log_prob", "--out", "r", "--overwrite")
    assert Path("r/predictions.csv").read_text() == before


@pytest.mark.slow
def test_a_folder_of_the_first_release_is_replaced_as_safely(study, run):
    shutil.copytree(ROOT / "tests/saved/run_1", "r")
    files = [mine(name) for name in ("predictions.csv", "model.npz", "report.html")]
    assert study().table["model"][0] == "GaussianMixture(1, 'diag')"
    assert all(path.read_text() == "mine" for path in files)

    run("fit", "data.csv", *ONE, "--out", "old")
    record = json.loads(Path("old/manifest.json").read_text())
    Path("old/manifest.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"files"}}))
    assert fingerprint(settings(lk.open_run("old").config)) == record["config_sha256"]
    again = "fit", "data.csv", *ONE, "--columns", "h", "--out", "old", "--overwrite"
    os.utime("old/results.csv", (time.time() + 60,) * 2)
    with pytest.raises(ValueError, match="results.csv exists"):
        run(*again)
    Path("old/results.csv").unlink()
    run(*again)
    assert lk.load("old/model.npz").columns == ("h",)


def test_a_replaced_file_keeps_its_permissions(study):
    study()
    KNOWN.save("model.npz")
    files = list(map(Path, ["model.npz", "r/results.csv", "r/manifest.json", "r/fits/00000.npz"]))
    for path in files:
        path.chmod(0o640)
    study(seeds=1)
    KNOWN.save("model.npz")
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_a_pipe_stays_a_pipe(run):
    KNOWN.save("model.npz")
    os.mkfifo(pipe := Path("pipe"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        run("impute", "model.npz", "data.csv", "--out", pipe, file=CLEAN)
        assert received.result() == CLEAN
        received = pool.submit(pipe.read_bytes)
        KNOWN.save(pipe)
        Path("copy.npz").write_bytes(received.result())
    assert pipe.is_fifo() and lk.load("copy.npz").columns == ("h", "w")


@pytest.mark.parametrize(
    ("file", "filled"),
    [
        ("h,w\n+1.2E-01,-5\n,+7\n", "h,w\n+1.2E-01,-5\n1.25,+7\n"),
        ('h,w\n-5%,"-$1,200.50"\n,$3\n2.5%,\n', 'h,w\n-5%,"-$1,200.50"\n1.25%,$3\n2.5%,70.5\n'),
        ("Title\n\nh;w\n1,5;1.200\n;950\n", "h;w\n1,5;1.200\n1,25;950\n"),
        ("h w\nTRUE 1\nNA 2\n", "h,w\nTRUE,1\n1.25,2\n"),
        ("h,w,=c\n1,,=1+1\n2,3,-\n3,4,+1+1\n", "h,w,'=c\n1,70.5,'=1+1\n2,3,'-\n3,4,'+1+1\n"),
    ],
)
def test_impute_writes_what_the_commands_read(run, file, filled):
    KNOWN.save("model.npz")
    assert run("impute", "model.npz", "data.csv", file=file) == filled
    before = lk.read_table("data.csv")
    assert run("impute", "model.npz", "data.csv", file=filled) == filled
    after = lk.read_table("data.csv").astype(object)
    assert after.mask(before.isna(), "gap").values.tolist() == before.astype(object).fillna("gap").values.tolist()


def test_text_survives_the_guard_against_formulas(tmp_path):
    cells = ["=1+1", "'=1", "@a", "-", "+A1", "-2+3", "-1e1+cmd|x", "'tis", "-$A$1"]
    write_csv(pd.DataFrame({"=name": cells, "y": 0.5}), tmp_path / "a.csv")
    assert not pd.read_csv(tmp_path / "a.csv").iloc[:, 0].str.match("[=+@-]").any()
    assert lk.read_table(tmp_path / "a.csv")["=name"].tolist() == cells


def test_a_file_without_a_header_is_imputed_without_one(run):
    lk.from_estimates(KNOWN.model, ESTIMATES, columns=["0", "1"]).save("model.npz")
    assert run("impute", "model.npz", "data.csv", "--no-header", file="1,2\n3,\n") == "1,2\n3,70.5\n"
    np.save("x.npy", np.random.default_rng(0).normal(size=(20, 2)))
    assert run("predict", "model.npz", "data.csv", file=run("impute", "model.npz", "x.npy")).count("\n") == 21


def test_new_files_are_checked_for_codes_and_keep_the_label_na(run):
    KNOWN.save("model.npz")
    for command in ("predict", "impute"):
        with pytest.raises(ValueError, match="'w' holds -99"):
            run(command, "model.npz", "data.csv", file=CLEAN + "1.5,-99\n1.9,-99\n")
        assert run(command, "model.npz", "data.csv", "--keep-codes").count("\n") == 7
    known = {"proportions": [1.0], "probabilities": [[[0.25, 0.75]]]}
    lk.from_estimates(lk.Mixture(lk.Categorical(["EU", "NA"]), 1), known, columns="region").save("model.npz")
    found = pd.read_csv(io.StringIO(run("predict", "model.npz", "data.csv", file="region\nEU\nNA\n")))
    np.testing.assert_allclose(found["log_prob"], np.log([0.25, 0.75]))


def test_any_damage_to_a_saved_model_is_the_usual_error(tmp_path):
    KNOWN.save(path := tmp_path / "model.npz")
    whole, outcomes = path.read_bytes(), set()
    changed = [whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in (1, 64)]
    for damaged in [*changed, *(whole[:i] for i in range(0, len(whole), 7))]:
        path.write_bytes(damaged)
        try:
            outcomes.add(repr(lk.load(path)))  # some bytes, such as those of a date, do not matter
        except ValueError as error:
            assert "is not a saved latentkit model, or it is damaged" in str(error) or "Cannot load" in str(error)
    assert outcomes == {repr(KNOWN)}


@pytest.mark.parametrize(
    "change", [{"columns": ["h"]}, {"n_obs": "many"}, {"dtype": "int8"}, {"status": "fine"}, {"fixed": "x"}]
)
def test_an_edited_record_is_damage_too(tmp_path, change):
    KNOWN.save(path := tmp_path / "model.npz")
    with np.load(path) as archive:
        arrays, record = dict(archive), json.loads(archive["record"].item())
    np.savez(path, **arrays | {"record": json.dumps(record | {"fit": record["fit"] | change})})
    assert zipfile.ZipFile(path).testzip() is None
    with pytest.raises(ValueError, match="damaged"):
        lk.load(path)


def test_estimates_cannot_drift_from_the_model(tmp_path):
    KNOWN.save(tmp_path / "model.npz")
    for fit in (KNOWN, lk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(KNOWN)), copy.deepcopy(KNOWN)):
        with pytest.raises(ValueError, match="read-only"):
            fit.estimates["means"] *= 10
        with pytest.raises(ValueError, match="read-only"):
            fit.params.family.means[0] = 0
        with pytest.raises(ValueError, match="from_estimates"):
            fit.estimates["means"] = np.zeros((1, 2))
    edited = KNOWN.estimates.copy()
    edited["means"] *= 2
    assert jax.tree.map(lambda values: 2 * values, KNOWN.estimates)["means"].tolist() == edited["means"].tolist()


@pytest.mark.slow
def test_output_survives_a_narrow_console_and_escape_codes(tmp_path):
    (tmp_path / "d.csv").write_text(CLEAN.replace("h,w", "\x1b[2Jσ,長さ"), encoding="utf-8")  # noqa: RUF001
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def output(*arguments):
        command = [sys.executable, "-m", "latentkit", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout

    summary = output("fit", "d.csv", *ONE, "--out", "r")
    assert b"\x1b" not in summary and rb"\x1b[2J\u03c3" in summary
    assert output("impute", "r/model.npz", "d.csv") == (tmp_path / "d.csv").read_bytes()
