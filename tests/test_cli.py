"""The command line, and the files that it reads."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import MEASUREMENTS, PENGUINS, same_partition

import latentkit as lk

CLEAN = "h,w\n1.5,60\n1.8,81\n1.7,72\n1.6,75\n"
ONE = ["--components", "1", "--covariance", "diag"]


@pytest.mark.slow
def test_fit_then_predict(run, tmp_path):
    arguments = ["fit", PENGUINS, "--columns", *MEASUREMENTS, "--components", "1:3", "--covariance", "full,EEE"]
    text = run(*arguments, "--out", "run")
    assert all(part in text for part in ("6 candidates by BIC", "species (not named)", "Left out: 2 rows"))
    assert len(pd.read_csv(tmp_path / "run" / "results.csv")) == 6

    record, saved = json.loads(run(*arguments, "--json")), lk.load(tmp_path / "run" / "model.npz")
    assert (record["n_components"], record["covariance"], record["n_obs"], record["bic"]) == (3, "EEE", 342, saved.bic)
    np.testing.assert_array_equal(record["estimates"]["means"], saved.estimates["means"])

    penguins = pd.read_csv(PENGUINS)
    printed = run("predict", "run/model.npz", "data.csv", file=penguins[penguins.columns[::-1]].to_csv(index=False))
    assert printed == (tmp_path / "run" / "predictions.csv").read_text()
    np.testing.assert_array_equal(pd.read_csv(io.StringIO(printed))["label"].fillna(-1), saved.predict(penguins))

    with pytest.raises(ValueError, match="--overwrite"):
        run(*arguments, "--out", "run")
    with pytest.raises(ValueError, match="is an input"):
        run("predict", "run/model.npz", "data.csv", "--out", "data.csv", "--overwrite")


@pytest.mark.parametrize(
    ("file", "options"),
    [
        (CLEAN.replace(",", ";"), []),
        (CLEAN.replace(",", "\t"), []),
        (CLEAN.replace(",", ", "), []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        ("Survey of heights\n\n" + CLEAN, ["--skip", "1"]),
        (CLEAN + "\n,\nNA,n/a\n", []),
        (CLEAN.replace(",", ";").replace(".", ","), ["--decimal", ","]),
        (CLEAN.replace("\n", "\r\n", 2), []),
        (CLEAN.replace("\n", "\r").rstrip(), []),
        (CLEAN.replace("\n", ",\n").replace("w,", "w"), []),
        (CLEAN.replace(",", "   ").replace("\n1", "\n  1"), ["--delimiter", " "]),
        (CLEAN.upper(), ["--columns", "h", "w"]),
        (CLEAN + " \n? , -999\n", ["--missing", "?", "-999"]),
        (CLEAN + "6.6,288\nSource: a survey\n", ["--footer", "2"]),
        (CLEAN.replace(",", ', "').replace("\n", '"\n'), []),
        ("Subject,h,w\n104,1.5,60\n17,1.8,81\n230,1.7,72\n8,1.6,75\n", []),
        ("h,w,PatientID,day\n1.5,60,9,1.03.2020\n1.8,81,4,2.03.2020\n1.7,72,5,3.03.2020\n1.6,75,1,4.03.2020\n", []),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        ("Survey\n" + CLEAN.replace(",", ";").replace(".", ","), []),
        (CLEAN.replace("w\n", "w\nm,kg\n"), ["--header-rows", "2"]),
        ('h,w,part\n1.5,60,"big\n1.8,81,nut\n1.7,72,12"\n1.6,75,nail\n', ["--no-quotes"]),
        (",id,h,w,name\n0,007,1.5,60,A\n1,012,1.8,81,B\n2,003,1.7,72,C\n3,004,1.6,75,D\n", []),
    ],
)
def test_files_as_people_save_them(run, file, options):
    record = json.loads(run("fit", "data.csv", *ONE, "--json", *options, file=file))
    assert (record["columns"], record["n_obs"]) == (["h", "w"], 4)
    np.testing.assert_allclose(record["estimates"]["means"], [[1.65, 72]])


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (CLEAN.replace("72", "?"), [], "Column 'w' holds '\\?' in row 3"),
        (CLEAN.replace(",72", ""), [], "line 4 has 1 field, and line 1 has 2"),
        (CLEAN.replace("72", '"72'), [], "quotation mark is not closed, near line 4"),
        (CLEAN.replace("72", "?"), ["--family", "categorical"], "row 3, column 'w' is '\\?'"),
        ("h,w\n1,n.d.\n2,n.d.\n5,n.d.\n3,n.d.\n4,7\n9,8\n7,9\n", [], "'n.d.' in row 1"),
        ("who,h\na,1\nb,5\nTotal,6\n", [], "'Total'.*footer"),
        (CLEAN + "1,1\n7.6,289\n", [], "the sums.*footer"),
        (CLEAN + "Source: a survey\n", [], "line 6 has 1 field.*footer"),
        (CLEAN.replace("1.7,72", "1.7,72,5"), [], "line 4 has 3 fields, and line 1 has 2"),
        (CLEAN + "1.9,90,1\n" * 9, ["--header"], "line 6 has 3 fields"),
        (CLEAN + "h,w,z\n" + "1.9,90,1\n" * 9, [], "line 6 has 3 fields"),
        (CLEAN.replace("h,w\n", ""), [], "--no-header"),
        (CLEAN.replace("h,w", "h,"), [], "names only one.*skip"),
        (CLEAN.replace("h", "h\u00f6he").encode("latin-1"), ["--encoding", "utf-8"], "encoding"),
        ("h;w\n1,500;a\n1,800;b\n", ["--family", "categorical"], "row 1, column 'h' is '1,500'.*decimal"),
        ("h,w\n1.5,60 kg\n1.8,81 kg\n1.7,72 kg\n", [], "'60 kg' in row 1"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n6.1,2.9,other\n", [], "--no-header"),
        ("5.1,?,3\n4.9,3.0,2\n6.1,2.9,7\n", ["--missing", "?"], "--no-header"),
        ("yes,red\nno,red\nyes,blue\n", ["--family", "categorical"], "--no-header"),
        ("who,h\na,1\nb,5\nMean,3\nSD,2.8\n", [], "Row 3 .*'Mean'.*footer 2"),
        ("who,h\na,1\nb,5\nTotal,6\nSource: us\n", ["--footer", "1"], "'Total'.*footer 2"),
        ('n,a,b\n"x,y",1,2\nz,3\nw,4,5\n', [], "line 3 has 2 fields"),
        ("h\tw\n0,123\t1\n1,500\t5\n2,500\t3\n", ["--thousands", ","], "'0,123' in row 1"),
        (CLEAN, ["--thousands", ".", "--decimal", "."], "Give the other mark as decimal"),
        ("", [], "no rows"),
        (CLEAN, ["--columns", "hh"], "Did you mean 'h'"),
        (CLEAN, ["--components", "9:1"], "--components"),
        (CLEAN, ["--components", "1:99999999999"], "limit"),
    ],
)
def test_bad_files_and_options_are_named(run, file, options, message):
    with pytest.raises(ValueError, match=message):
        run("fit", "data.csv", *options, file=file)


def test_a_file_without_a_header(run):
    record = json.loads(run("fit", "data.csv", *ONE, "--json", "--no-header", file=CLEAN.replace("h,w\n", "")))
    np.testing.assert_allclose(record["estimates"]["means"], [[1.65, 72]])


def test_a_file_name_is_not_a_pattern(tmp_path):
    (tmp_path / "a1.csv").write_text("x\n1\n")
    (tmp_path / "a[1].csv").write_text(CLEAN)
    assert lk.read_table(tmp_path / "a[1].csv").shape == (4, 2)


def test_an_error_is_one_line_and_a_failing_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = subprocess.run([sys.executable, "-m", "latentkit", "fit", "absent.csv"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: There is no file absent.csv.\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kmeans", "soft-kmeans"])
def test_other_models_and_criteria(run, kind):
    file = "x\n" + "".join(f"{10 * (i % 3) + i / 100}\n" for i in range(30))
    arguments = ["fit", "data.csv", "--model", kind, "--components", "1:4", "--criterion", "silhouette", "bic"]
    record = json.loads(run(*arguments, "--json", file=file))
    assert (record["n_components"], record["criterion"], record["inertia"] is None) == (
        3,
        "silhouette",
        kind != "kmeans",
    )
    assert record["silhouette"] > 0.95
    with pytest.raises(ValueError, match="--covariance applies"):
        run(*arguments, "--covariance", "full")


@pytest.mark.slow
def test_an_hmm_on_a_long_table_of_mixed_columns(run, tmp_path):
    rng, states = np.random.default_rng(0), np.arange(120) // 10 % 2
    table = pd.DataFrame({"who": np.repeat(["ann", "bo", "cy"], 40), "day": np.tile(np.arange(40), 3)})
    table = table.assign(
        calls=rng.poisson(2 + 12 * states), mood=np.where(rng.random(120) < 0.2 + 0.6 * states, "up", "down")
    )
    table = table.sort_values("day", kind="stable")
    common = ["fit", "data.csv", "--model", "hmm", "--groups", "who", "--components", "1:2", "--n-starts", "2"]
    text = run(*common, "--family", "poisson", file=table.to_csv(index=False))
    assert "who (groups), day (a row counter), mood (text)" in text
    assert "HMM(Poisson(), 2) on 120 steps in 3 sequences" in text

    run(*common, "--family", "calls=poisson", "mood=categorical", "--out", "run")
    printed = pd.read_csv(io.StringIO(run("predict", "run/model.npz", "data.csv")))
    assert same_partition(printed["label"], states[table.index])
    np.testing.assert_allclose(printed["posterior_0"], lk.load(tmp_path / "run/model.npz").posterior(table)[:, 0])


def test_latent_classes_use_the_columns_of_text(run):
    rows = "".join(f"p{i},{'yes' if i % 3 else 'no'},{i % 2}\n" for i in range(30))
    record = json.loads(
        run("fit", "data.csv", "--family", "categorical", "--components", "1", "--json", file="name,a,b\n" + rows)
    )
    assert (record["columns"], record["alphabets"]) == (["a", "b"], [["no", "yes"], [0, 1]])
    np.testing.assert_allclose(record["estimates"]["probabilities"], [[[1 / 3, 2 / 3], [0.5, 0.5]]])
    with pytest.raises(ValueError, match="--df applies to --family student-t"):
        run("fit", "data.csv", "--df", "3")


@pytest.mark.slow
def test_an_empty_row_is_a_missing_step_unless_it_lacks_the_time_too(run):
    arguments = "fit", "data.csv", "--model", "hmm", "--family", "poisson", "--components", "1"
    assert "Missing: 1 cell" in run(*arguments, file="count\n3\n4\n\n9\n8\n")
    assert "Missing" not in run(*arguments, file="\ncount\n3\n4\n9\n8\n\n\n")
    assert "Missing: 1 cell" in run(*arguments, file="day,count\nMo,3\nTu,\n,\nWe,9\nTh,8\n")


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "npy", "tsv", "csv.gz", "csv.bz2"])
def test_other_formats(kind, tmp_path):
    table, path = pd.read_csv(PENGUINS), tmp_path / f"penguins.{kind}"
    if kind == "npy":
        np.save(path, table := table[MEASUREMENTS].set_axis(list("0123"), axis=1))
    elif kind.startswith(("tsv", "csv")):
        table.to_csv(path, sep="\t" if kind == "tsv" else ",", index=False)
    else:
        table.to_excel(path, index=False, startrow=2, startcol=1) if kind == "xlsx" else table.to_parquet(path)
    pd.testing.assert_frame_equal(lk.read_table(path), table, check_dtype=False, check_exact=True)
    if kind != "tsv":
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(ValueError, match="Cannot read"):
            lk.read_table(path)


def test_sheets_and_notations(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"a": ["1.200,5", 2.125, " n/a"], "b": ["None", "x", "NA"], "c": 1}).to_excel(
            book, sheet_name="one", index=False
        )
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="two")
    with pytest.raises(ValueError, match="'one', 'two'. Give sheet"):
        lk.read_table(path)
    with pytest.raises(ValueError, match="delimiter does not apply"):
        lk.read_table(path, delimiter=";")
    table = lk.read_table(path, sheet="one", decimal=",", thousands=".")
    np.testing.assert_array_equal(table["a"], [1200.5, 2.125, np.nan])
    assert table["b"].fillna("-").tolist() == ["None", "x", "-"]


def test_odd_cells_of_typed_files(run, tmp_path):
    table = pd.DataFrame({"k": [4, 9, 2], "a": [1.5, 2, 4], "l": [[1, 2], [3], [4]]}).set_index("k", drop=False)
    table.to_parquet(tmp_path / "t.parquet")
    assert json.loads(run("fit", "t.parquet", *ONE, "--json"))["left_out"]["l"] == "lists"
    np.save(tmp_path / "big.npy", np.array([[1, 2], [np.nan, np.nan], [3, 5]], ">f8"))
    assert lk.read_table(tmp_path / "big.npy", missing=None).sum().tolist() == [4, 7]
    for cell, message in [("=A2+1", "formula in A3 has no value"), ("#DIV/0!", "'#DIV/0!' in row 2")]:
        pd.DataFrame({"a": [1.5, cell, 4, 7]}).to_excel(tmp_path / "t.xlsx", index=False)
        with pytest.raises(ValueError, match=message):
            run("fit", "t.xlsx")
    with pytest.raises(ValueError, match="no rows"):
        lk.read_table(tmp_path / "t.xlsx", footer=6)


@pytest.mark.slow
def test_ids_stay_as_written_and_marks_are_remembered(run):
    file = "id;A;land;n\n1.1;-1,50;NA;3\n1.10;-999;DE;\n007;2,5;=x;1234567890123456789\n007;5;FR;0\n"
    options = "--decimal", ",", "--columns", "a"
    run("fit", "data.csv", *ONE, *options, "--missing", "-999", "--out", "run", file=file)
    assert run("impute", "run/model.npz", "data.csv", *options[:2]) == file.replace("-999", "2,0").replace("=", "'=")
    assert run("predict", "run/model.npz", "data.csv", *options[:2]).splitlines()[2] == "2,,,"
    record = run("fit", "data.csv", *ONE, *options, "--model", "hmm", "--groups", "id", "--json")
    assert json.loads(record)["n_groups"] == 3
    for wrong, message in [(["--out", "filled.xlsx"], "end in .csv"), (["--seed", "1"], "--draw")]:
        with pytest.raises(ValueError, match=message):
            run("impute", "run/model.npz", "data.csv", *wrong)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--model", "hmm", "--groups", "island"]])
def test_a_folder_is_streamed(run, tmp_path, options):
    table = pd.read_csv(PENGUINS).dropna().sort_values("island")[["island", *MEASUREMENTS]]
    (tmp_path / "parts").mkdir()
    table[:100].to_parquet(tmp_path / "parts/1.parquet"), table[100:].to_csv(tmp_path / "parts/2.csv", index=False)
    options = [*options, "--components", "2", "--covariance", "EEE", "--json"]
    whole = json.loads(run("fit", "data.csv", *options, "--out", "whole", file=table.to_csv(index=False)))
    assert json.loads(run("fit", "parts", *options, "--out", "run"))["bic"] == pytest.approx(whole["bic"])
    wanted = pd.read_csv(tmp_path / "whole/predictions.csv")
    for text in (run("predict", "whole/model.npz", "parts"), (tmp_path / "run/predictions.csv").read_text()):
        pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(text)), wanted, atol=1e-3)
    assert lk.reproduce("run")
    with pytest.raises(ValueError, match="inside the data"):
        run("fit", "parts", *options, "--out", "parts/run")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sandwich", "bootstrap"])
def test_standard_errors_on_request(run, tmp_path, method):
    x = np.random.default_rng(0).normal(size=200)
    file, options = (
        pd.DataFrame({"x": x, "w": 50}).to_csv(index=False),
        [*ONE, "--survey-weights", "w", "--errors", method],
    )
    record = json.loads(run("fit", "data.csv", *options, "--json", "--out", "run", file=file))
    assert record["standard_errors"]["means"] == [[pytest.approx(x.std() / 200**0.5, rel=0.08)]]
    assert ("intervals" in record, record["n_obs"]) == (method == "bootstrap", 200)
    for text in (run("fit", "data.csv", *options), (tmp_path / "run/report.html").read_text()):
        assert "means[0, x]" in text and record["error_method"] in text


@pytest.mark.slow
def test_labels_holes_and_imputing(run, tmp_path):
    table = pd.read_csv(PENGUINS)[["species", *MEASUREMENTS]]
    given = table.mask(np.random.default_rng(0).random(table.shape) < [0.8, 0.1, 0.1, 0.1, 0.1])
    arguments = "--labels", "species", "--components", "3", "--covariance", "EEE", "--prior", "--out", "run"
    text = run(
        "fit", "data.csv", *arguments, "--fixed", '{"proportions": [null, 0.2, null]}', file=given.to_csv(index=False)
    )
    assert all(
        part in text for part in ("species (labels)", "2 is Gentoo", "Fixed: proportions (1 of 3)", "Prior", "Missing")
    )
    assert (pd.read_csv(tmp_path / "run/predictions.csv")["class"] == table["species"]).mean() > 0.93
    filled = pd.read_csv(io.StringIO(run("impute", "run/model.npz", "data.csv")))
    pd.testing.assert_frame_equal(filled.where(given.notna()), given)
    assert filled[MEASUREMENTS].notna().all(axis=None) and lk.reproduce("run")


def test_experts_fit_and_predict_new_covariates(run, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["u", "v"]).assign(note="text")
    table["y"] = np.where(table["v"] + rng.logistic(size=200) / 2 > 0, 5 + table["u"], -2 * table["u"]) + rng.normal(
        0, 0.3, 200
    )
    arguments = "--model", "experts", "--target", "y", "--columns", "u", "--gate", "v", "--components", "1:2"
    text = run("fit", "data.csv", *arguments, "--n-starts", "4", "--out", "run", file=table.to_csv(index=False))
    assert "Columns used: y, given u, v" in text and "gate v" in text and "coefficients v" not in text
    saved = lk.load(tmp_path / "run/model.npz")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "run/predictions.csv")["mean"], saved.predict_mean(table))
    printed = pd.read_csv(io.StringIO(run("predict", "run/model.npz", "data.csv", file="v,u\n9,1\n,\n-9,1\n")))
    np.testing.assert_allclose(printed[["mean", "variance"]], [[6, 0.09], [np.nan] * 2, [-2, 0.09]], atol=0.15)


def test_factors_from_rows_and_from_a_matrix(run, tmp_path):
    arguments = "--model", "factor", "--components", "1", "--json"
    rows = json.loads(run("fit", PENGUINS, "--columns", *MEASUREMENTS, *arguments, "--out", "run"))
    scores = pd.read_csv(tmp_path / "run/predictions.csv")["factor_0"]
    np.testing.assert_allclose(scores, lk.load(tmp_path / "run/model.npz").predict(pd.read_csv(PENGUINS))[:, 0])
    matrix = pd.read_csv(PENGUINS)[MEASUREMENTS].corr().to_csv()
    other = json.loads(run("fit", "data.csv", *arguments, "--n-obs", "342", file=matrix))
    assert other["diagnostics"]["chi_square"] == pytest.approx(rows["diagnostics"]["chi_square"], abs=1e-4)
