"""Files as people save them give the clean file's table, or an error that names the cause."""

import decimal
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from PIL import Image

import latentkit as lk
from latentkit.streams import readers

_RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"length": _RNG.normal(41, 3, 40).round(1), "mass": _RNG.normal(3600, 300, 40).round(2)})
CLEAN = TABLE.to_csv(index=False)
WORDS = pd.DataFrame(_RNG.choice(["Never", "Rarely", "Often"], (40, 3)), columns=["q1", "q2", "q3"])


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return lk.read_table(tmp_path / name, **options)

    return read


def masses(form, **keywords):
    return TABLE.assign(mass=TABLE["mass"].map(form)).to_csv(index=False, **keywords)


def european(value, mark="."):
    return f"{value:_.2f}".replace(".", ",").replace("_", mark)


FORMS = {
    "decimal commas": (TABLE.to_csv(index=False, sep=";", decimal=","), "decimal mark"),
    "decimal commas and tabs": (TABLE.to_csv(index=False, sep="\t", decimal=","), "decimal mark"),
    "decimal commas in quotes": (TABLE.to_csv(index=False, decimal=","), "decimal mark"),
    "decimal commas and spaces": (TABLE.to_csv(index=False, sep=" ", decimal=","), "decimal mark"),
    "thousands commas": (masses("{:,.2f}".format), "',' marks thousands"),
    "thousands points": (masses(european, sep=";", decimal=","), "'.' marks thousands"),
    "thousands spaces": (masses(lambda v: european(v, "\u202f"), sep=";", decimal=","), "' ' marks thousands"),
    "thousands apostrophes": (masses(lambda v: f"{v:,.2f}".replace(",", "\u2019")), "marks thousands"),
    "dollars": (masses("${:,.2f}".format), "with $"),
    "euros": (masses(lambda v: european(v) + "\u00a0€", sep=";", decimal=","), "with €"),
    "pounds in cp1252": (masses("£{:.2f}".format).encode("cp1252"), "with £"),
    "per cent": (masses("{:.2f} %".format), "with %"),
    "a title": ("Survey of March\n" + CLEAN, "1 line of titles"),
    "a title with a comma": ("Survey, March 2021\n\n" + CLEAN, "2 lines of titles"),
    "a padded title": ("Survey of March,\n,\n" + CLEAN, "2 lines of titles"),
    "a title and decimal commas": ("Survey, March\n" + TABLE.to_csv(index=False, sep=";", decimal=","), "1 line"),
    "details": ("Operator:,Ann\nRate:,100\n\n" + CLEAN, "3 lines of titles"),
    "comments": ('# exported 2021-03-01\n# units: mm, g\n# a 12" tube, "old\n' + CLEAN, "3 lines of titles"),
    "many comments": ("# a note\n" * 500 + CLEAN, "500 lines"),
    "NumPy's header": ("# made by savetxt\n# " + TABLE.to_csv(index=False, sep=" "), "spaces separate"),
    "sep=": ("sep=;\r\n" + TABLE.to_csv(index=False, sep=";"), "gives the delimiter"),
    "aligned": (TABLE.to_string(index=False), "spaces separate"),
    "aligned with an index": (TABLE.to_string(), "begins with its name"),
    "aligned below a title": ("Run 3 of the survey\n" + TABLE.to_string(index=False), "1 line of titles"),
    "write.table": (TABLE.rename(str).to_csv(sep=" ", index_label=False, quoting=2), "begins with its name"),
    "write.table with tabs": (TABLE.to_csv(sep="\t", index_label=False), "begins with its name"),
    "write.table with commas": (TABLE.rename(str).to_csv(index_label=False, quoting=2), "begins with its name"),
    "UTF-16": (TABLE.to_csv(index=False, sep="\t").encode("utf-16"), "utf-16"),
    "UTF-16 with no mark": (CLEAN.encode("utf-16-be"), "utf-16-be"),
    "UTF-32": (CLEAN.encode("utf-32"), "utf-32"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_ordinary_form_needs_no_option_and_is_announced(read, caplog, form):
    content, said = FORMS[form]
    pd.testing.assert_frame_equal(read(content).drop(columns="Unnamed: 0", errors="ignore"), TABLE, check_exact=True)
    (line,) = caplog.messages
    assert said in line and "\n" not in line


@pytest.mark.parametrize("form", ["thousands points", "dollars", "details", "write.table", "UTF-16"])
def test_a_stream_reads_the_same_and_says_so_once(tmp_path, caplog, form):
    content = FORMS[form][0]
    (path := tmp_path / "data.csv.gz").write_bytes(gzip.compress(content.encode() if type(content) is str else content))
    files = lk.scan(path)
    for _ in range(2):
        pd.testing.assert_frame_equal(pd.concat(piece.data for piece in files())[list(TABLE)], TABLE)
    assert len(caplog.messages) == 1


def test_a_clean_file_is_read_without_a_word(read, caplog):
    pd.testing.assert_frame_equal(read(CLEAN), TABLE)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("h\n1,5\n1,8\n2\n", {}, {"h": [1.5, 1.8, 2]}),
        ("h\n1,234.5\n950\n", {}, {"h": [1234.5, 950]}),
        ('"h"\n"1" 1.5\n"2" 1.8\n', {}, {"Unnamed: 0": [1, 2], "h": [1.5, 1.8]}),
        ("h, m;w, kg\n1,5;60,1\n1,8;81,5\n", {}, {"h, m": [1.5, 1.8], "w, kg": [60.1, 81.5]}),
        ("1,5\t2,5\n1,8\t3,5\n", {"header": False}, {"0": [1.5, 1.8], "1": [2.5, 3.5]}),
        ("h;w\n1,5;1.200\n1,8;950\n", {}, {"h": [1.5, 1.8], "w": [1200, 950]}),
        ('h,w\n1.5,"1,200"\n1.8,950\n', {}, {"h": [1.5, 1.8], "w": [1200, 950]}),
        ("h;w\n1;1.200\n3;9.500\n", {"thousands": "."}, {"h": [1, 3], "w": [1200, 9500]}),
        ("h;w\n1;1.200\n3;9.500\n", {"decimal": "."}, {"h": [1, 3], "w": [1.2, 9.5]}),
        ("h,w\n1,1.200\n3,9.500\n", {}, {"h": [1, 3], "w": [1.2, 9.5]}),
        ('w\n"12,34,567"\n"1,000"\n', {}, {"w": [1234567, 1000]}),
        ('w\n-$5.50\n"($1,200.00)"\n$-2\n7\n', {}, {"w": [-5.5, -1200, -2, 7]}),
        ("w,a\n0.000000000000000000012345,1\n1,2\n", {}, {"w": [1.2345e-20, 1], "a": [1, 2]}),
        ("t,u\nTRUE,true\nFALSE,0.5\n,False\n", {}, {"t": [1, 0, np.nan], "u": [1, 0.5, 0]}),
        ("# of pups,age\n1,2\n3,5\n", {}, {"# of pups": [1, 3], "age": [2, 5]}),
        ("#,age\n1,2\n3,5\n", {}, {"#": [1, 3], "age": [2, 5]}),
        ("a,a,a.1\n1,2,3\n3,5,4\n", {}, {"a": [1, 3], "a.2": [2, 5], "a.1": [3, 4]}),
        ("h,w\nm,kg\n1.5,60\n1.8,81\n", {"header_rows": 2}, {"h": [1.5, 1.8], "w": [60, 81]}),
        ("# a,b\nh,w\n1.5,60\n", {"skip": 1}, {"h": [1.5], "w": [60]}),
        ('w\n"$12,345"\n"$1,234"\n$987\n$(5)\n', {}, {"w": [12345, 1234, 987, -5]}),
        ("h,w\n1.5,.\n.,81\n1.7,72\n", {}, {"h": [1.5, np.nan, 1.7], "w": [np.nan, 81, 72]}),
        ("GDP,,\n,,\n2018,2019,2020\n5,6,9\n", {}, {"2018": [5], "2019": [6], "2020": [9]}),
        ("h;w\n" + "1;5\n" * 300 + "2;7,5\n", {}, {"h": [1] * 300 + [2], "w": [5] * 300 + [7.5]}),
        ("h,w,\n1.5,60\n1.8,81\n", {}, {"h": [1.5, 1.8], "w": [60, 81], "Unnamed: 2": [np.nan] * 2}),
    ],
)
def test_small_files(read, content, options, wanted):
    pd.testing.assert_frame_equal(read(content, **options).astype(float), pd.DataFrame(wanted, dtype=float))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("h;w\n1;1.200\n3;9.500\n", "'1.200', which is ambiguous.*thousands '.'"),
        ("h;v;w\n1,5;2.5;1.200\n3,5;1.5;9.500\n", "'1.200', which is ambiguous"),
        ('q,w\n"1,2",1.234\n3,2.987\n', "'1.234', which is ambiguous"),
        ("h\tw\n1\t12.345\n2\t987\n", "'12.345', which is ambiguous"),
        ("h;w\n" + "1;5\n" * 300 + "1.234;7\n", "'1.234', which is ambiguous"),
        ("h\tw\n" + "1\t5\n" * 300 + "1.234\t7,5\n", "'1.234', which is ambiguous"),
        ('w,q\n1.5,"1,2"\n2.5,3\n', "'1,2' in row 0.*may be a list"),
        ("t,x\r\r\ns,kg\r\r\n1,5\r\r\n2,7\r\r\n3,4\r\r\n", "header_rows 2"),
        ("id,smokes,which,,area\n,Response,A,B,Response\n" + "7,Yes,A,,N\n8,No,,B,S\n" * 20, "header_rows 2"),
        ("name,x,y\n\nAnn,n.d.,n.d.\nBob,1.5,2.5\nCy,2.5,3.1\nDi,2.2,1.0\n", "'n.d.'"),
        ('name,note,x\nA,ok,1.5\nB,"big one,2.5\nC,fine,?\nC,"a",3.5\nD,York,2.2\n', "in row 2 joins"),
        ("name,a\nN,120\nS,340\nE,215\nW,180\nAll,855\n", "'All'.*the sums"),
        ("h;w\n1;1,200\n3;9,500\n", "'1,200' in row 0.*decimal comma.*thousands"),
        ('h,w\n1,"1,200"\n3,950\n', "'1,200' in row 0.*decimal comma.*thousands"),
        ("h;w\n1;1.5\n3;2,5\n", "'2,5' in row 1.*also holds '1.5'"),
        ("h,w\n1,$5\n3,€7\n", "'€7' in row 1.*one unit"),
        ("h,w\n1,12%\n3,0.5\n", "'12%' in row 0.*'0.5', lack the sign"),
        ("h;w\n1,5;2\n2,5;3\nn.d.;4\n3,5;9\n", "'n.d.' in row 2"),
        ("Body mass\n1 234\n12 500\n", "separate columns or mark thousands"),
        ("a,b;c\nx,y;z\nu,v;w\n", "Both ',' and ';'"),
        ("id,h\n1,1,5\n2,1,8\n3,1,7\n", "line 2 has 3 fields, and line 1 has 2"),
        ("a,b\n1,2\n3,4\n\nx,y,z\n" + "1,2,3\n" * 30, "line 5 has 3 fields"),
        ("Survey\n1.5,60\n1.8,81\n1.7,72\n", "--no-header"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n1 5 2\n3 3 8\n", "line 3 has 2 fields"),
        (CLEAN.replace("mass\n", "mass\nmm,g\n"), "2 rows.*'mm'.*header_rows 2"),
        ("Survey, March\n" + CLEAN, "'length'.*skip"),
        (WORDS.to_csv(index=False).replace("q3\n", 'q3\nWhy?,"How,\nnow?",Who?\nID1,ID2,ID3\n'), "header_rows 3"),
        (WORDS.to_csv(index=False) * 2, "Row 41 .* repeats the header"),
        ('part,y\nbolt,1.5\n"big one,2.5\nnut,3.1\npipe 12",0.5\nnail,2.2\n', "in row 2 joins.*--no-quotes"),
        ('y,part\n1.5,bolt\n2.5,"\n3.1,"\n0.5,pipe\n', "in row 2 joins"),
        ('a,b,y\nu,v,1\n"p,q,2\nr,s",3\nt,u,4\n', "joins the lines 3 to 4"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        lk.fit(lk.KMeans(1), read(content))


def test_text_stays_text(read):
    inches = 'part\ty\n"big one\t2.5\nnut\t3.1\npipe 12"\t0.5\n'
    assert read(inches, quotes=False)["part"].tolist() == ['"big one', "nut", 'pipe 12"']
    assert len(read(inches, quotes=True)) == 1
    assert read('where,y\n"1 Main St,\nTown",1.5\nhere,2\n')["where"][0] == "1 Main St,\nTown"
    regions = read("region,y\nEU,1.5\nNA,2.5\n,0.5\n?,1\nnull,NA\n", text="region", missing="?")
    assert regions["region"].fillna("-").tolist() == ["EU", "NA", "-", "-", "null"] and regions["y"].hasnans
    assert read("dose,y\n10%,1\n20%,2\nmore,4\n")["dose"].tolist() == ["10%", "20%", "more"]
    assert read("Survey\n" + WORDS.to_csv(index=False)).equals(WORDS)
    for name in ("species", "full name"):
        assert read(f"{name}\n" + "Iris setosa\nIris virginica\n" * 15).shape == (30, 1)


def test_no_row_of_data_is_taken_for_a_title(read):
    late = read("name,status,score\np0,new,\np1,new,\n\np2,new,\n" + "".join(f"q{i},old,1.{i}\n" for i in range(30)))
    assert list(late) == ["name", "status", "score"] and len(late) == 33
    assert len(read("#DIV/0!,2.5\n1,2\n3,5\n", header=False)) == 3
    assert len(read("n,price,tax\n2,19.98,3.80\n3,29.97,5.69\n5,49.95,9.49\n1,9.99,1.90\n4,39.96,7.59\n")) == 5


@pytest.mark.parametrize(("first", "second"), [("1.234", "1.234.567"), ("15%", "0.15"), ("0.15", "15%"), ("$5", "€5")])
def test_the_parts_of_a_table_must_agree_in_their_notation(tmp_path, first, second):
    for name, cell in {"a": first, "b": second}.items():
        (tmp_path / f"{name}.tsv").write_text(f"x\ty\n{cell}\t1\n", encoding="utf-8")
    (tmp_path / "c.tsv").touch()
    for read in (lk.read_table, lambda folder: list(lk.scan(folder)())):
        with pytest.raises(ValueError, match="'x' has .* in one part of the data"):
            read(tmp_path)


@pytest.mark.parametrize("name", ["höhe", "µg", "°C and µm", "São Paulo", "€", "Größe"])
def test_the_western_encoding_is_detected_however_late_it_shows(read, name):
    encoding = "cp1252"
    assert read(CLEAN.replace("length", name).encode(encoding)).columns[0] == name
    late = "place,y\n" + "here,1.5\nthere,2.25\n" * 20_000 + f"{name},3\n"
    assert read(late.encode(encoding))["place"].iloc[-1] == name
    with pytest.raises(ValueError, match="Give its encoding"):
        read(late.encode(encoding), encoding="utf-8")


@pytest.mark.parametrize(("name", "encoding"), [("длина", "cp1251"), ("身長と体重", "cp932")])
def test_another_alphabet_is_read_once_its_encoding_is_given(read, name, encoding):
    assert read(CLEAN.replace("length", name).encode(encoding), encoding=encoding).columns[0] == name


@pytest.mark.parametrize("padding", range(4))
def test_utf8_is_recognised_wherever_the_sample_ends(read, caplog, padding):
    assert read("place" + "s" * padding + ",y\n" + "東京大阪,1\n" * 20_000).iloc[-1, 0] == "東京大阪"
    assert not caplog.messages


def with_subtotals(table, size, above=False):
    blocks = [table[start : start + size] for start in range(0, len(table), size)]
    return pd.concat([part for each in blocks for part in [each, each.sum().to_frame().T][:: -1 if above else 1]])


def _summaries():
    rng, sums = np.random.default_rng(1), TABLE.sum().to_frame().T
    ratings, long = pd.DataFrame(rng.integers(1, 6, (60, 4))), pd.DataFrame(rng.normal(5, 1, (30_000, 2)).round(3))
    centred = pd.DataFrame(rng.normal(size=(200, 3)).round(2))
    return {
        "last": pd.concat([TABLE, sums]).assign(faults=0, site="a"),
        "first": pd.concat([sums, TABLE]),
        "rounded": pd.concat([TABLE, sums.round()]),
        "with a year": pd.concat([TABLE, sums]).assign(year=2021),
        "of one column": pd.concat([TABLE, sums.assign(length=np.nan)]),
        "beside a mean": pd.concat([TABLE, sums.assign(length=41.0)]),
        "before other rows": pd.concat([TABLE, sums, TABLE.std().to_frame().T]),
        "means": pd.concat([TABLE, (sums / 40).round(2)]).assign(site=["a", "b"] * 20 + ["Ø"]),
        "means among names": pd.concat([TABLE, (sums / 40).round(4)]).assign(who=[f"p{i}" for i in range(41)]),
        "subtotals": with_subtotals(TABLE, 8),
        "subtotals above": with_subtotals(TABLE, 8, above=True),
        "a total above subtotals": pd.concat([sums, with_subtotals(TABLE, 8)]),
        "pairs": with_subtotals(TABLE[["mass"]], 2),
        "ratings": with_subtotals(ratings, 6),
        "centred": with_subtotals(centred, 200),
        "long": with_subtotals(long, 30_000),
        "long, above": with_subtotals(long, 30_000, above=True),
        "long subtotals": with_subtotals(long, 5000)[:-1],
    }


@pytest.mark.parametrize("kind", _summaries())
def test_totals_are_told_by_their_values(read, tmp_path, monkeypatch, kind):
    table = _summaries()[kind].add_prefix("x")
    with pytest.raises(ValueError, match="the sums or the means.*footer 0"):
        read(table.to_csv(index=False))
    monkeypatch.setattr(readers, "CELLS", 4000)
    with pytest.raises(ValueError, match="the sums or the means"):
        list(lk.scan(tmp_path / "data.csv")())
    assert len(lk.read_table(tmp_path / "data.csv", footer=0)) == len(table)


def ordinary_table(rng):
    n, d = rng.choice([6, 12, 40, 300]), rng.integers(1, 9)
    level = rng.choice([1, 2, 4], (n, 1))
    return pd.DataFrame(
        [
            rng.normal(rng.choice([0, 10]), 1, (n, d)).round(rng.integers(0, 4)),
            rng.poisson(level * rng.choice([0.1, 1, 20]), (n, d)),
            np.clip(np.round(rng.normal(level, 0.4, (n, d))), 1, 5),
            rng.lognormal(0, 2, (n, d)).round(rng.integers(0, 3)),
            np.c_[np.arange(n)[:, None] * [1, 2, 5], rng.normal(size=(n, d))],
        ][rng.integers(5)]
    ).add_prefix("x")


def test_ordinary_tables_are_read_whole(read, rng):
    for table in (ordinary_table(rng) for _ in range(150)):
        pd.testing.assert_frame_equal(read(table.to_csv(index=False)), table)


def test_marks_are_missing_in_columns_of_every_type(tmp_path):
    columns = {
        "single": np.float32([1.5, -999.9]),
        "decimal": [decimal.Decimal("1.5"), decimal.Decimal("-999.90")],
        "dictionary": pd.Categorical(["NA", "?"]),
        "numbers in a dictionary": pd.Categorical([1.5, -999.9]),
        "text": ["1.5", "-999.90"],
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "d.parquet")
    table = lk.read_table(tmp_path / "d.parquet", missing=[-999.9, "?"])
    assert table.iloc[0].tolist() == [1.5, 1.5, "NA", 1.5, 1.5] and table.iloc[1].isna().all()


def workbook(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_merged_cells_and_titles_in_a_sheet(tmp_path):
    rows = [["Survey"], [], ["site", "h", "w"], ["a", 1.5, 60], [None, 1.8, 81], ["b", 1.7, 72], [None, 1.6, 75]]
    table = lk.read_table(workbook(tmp_path / "a.xlsx", rows, ["A1:C1", "A4:A5", "A6:A7"]))
    assert table.to_dict("list") == {"site": list("aabb"), "h": [1.5, 1.8, 1.7, 1.6], "w": [60, 81, 72, 75]}
    with pytest.raises(ValueError, match="B5:C5 are merged across columns"):
        lk.read_table(workbook(tmp_path / "b.xlsx", rows, ["B5:C5"]))


def test_formulas_that_were_never_calculated(tmp_path):
    made = workbook(tmp_path / "made.xlsx", [["a", "b"], [1.5, "=A2-1.5"], [4, 7]])

    def stored(flag):
        with zipfile.ZipFile(made) as old, zipfile.ZipFile(tmp_path / "new.xlsx", "w") as new:
            for name in old.namelist():
                xml = old.read(name).replace(b"<v />", b"<v>0</v>").replace(b"<v></v>", b"<v>0</v>")
                new.writestr(name, xml.replace(b'fullCalcOnLoad="1"', flag))
        return tmp_path / "new.xlsx"

    assert lk.read_table(stored(b""))["b"].tolist() == [0, 7]
    with pytest.raises(ValueError, match="formula in B2 .* never calculated"):
        lk.read_table(stored(b'fullCalcOnLoad="1"'))


def test_a_picture_keeps_its_sixteen_bits(tmp_path):
    Image.fromarray(np.uint16([[0, 300], [4095, 65535]])).save(tmp_path / "grey.png")
    assert lk.read_table(tmp_path / "grey.png")["red"].tolist() == [0, 300, 4095, 65535]


def test_columns_whose_names_read_the_same_are_refused():
    with pytest.raises(ValueError, match="1 and '1' read the same"):
        lk.fit(lk.KMeans(1), TABLE.set_axis([1, "1"], axis=1))


def test_hive_folder_names_are_columns(tmp_path):
    table = TABLE.assign(site=["a/b"] * 20 + [None] * 20, year=np.repeat([9, 10, 9, 10], 10))
    table.to_parquet(tmp_path / "hive", partition_cols=["site", "year"])
    found = lk.read_table(tmp_path / "hive")
    pd.testing.assert_frame_equal(*(each.sort_values("mass", ignore_index=True) for each in (found, table)))
    pd.testing.assert_frame_equal(
        pd.concat([piece.data for piece in lk.scan(tmp_path / "hive")()], ignore_index=True), found
    )

    (tmp_path / "hive/_delta_log").mkdir()
    for folder in (tmp_path, tmp_path / "hive", next((tmp_path / "hive").glob("site=*"))):
        with pytest.raises(ValueError, match="is a Delta table"):
            lk.fit(lk.KMeans(1), folder)


SURVEY = pd.DataFrame({"sex": [1, 2, 2, 9, 1], "age": [30.0, 41, 99, 25, 60], "vote": [1, 2, 1, 1, 2]}, dtype=float)
LABELS = {"sex": {1: "male", 2: "female", 9: "refused"}, "age": {99: "not known"}, "vote": {1: "None", 2: "Green"}}


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_missing_codes_and_value_labels(run, tmp_path, suffix):
    path = tmp_path / f"survey.{suffix}"
    if suffix == "sav":
        pyreadstat.write_sav(SURVEY, path, variable_value_labels=LABELS, missing_ranges={"age": [99]})
    else:
        coded = SURVEY.astype(object).replace({"age": {99: "a"}})
        pyreadstat.write_dta(coded, path, variable_value_labels=LABELS, missing_user_values={"age": ["a"]})
    table = lk.read_table(path, missing="refused")
    assert table["sex"].astype(object).fillna("-").tolist() == ["male", "female", "female", "-", "male"]
    np.testing.assert_array_equal(table["age"], [30, 41, np.nan, 25, 60])
    assert lk.read_table(path, missing=9)["sex"].equals(table["sex"])
    assert lk.fit(lk.Mixture(lk.Categorical(), 1), table, columns="vote").alphabets == (("Green", "None"),)
    np.testing.assert_allclose(lk.fit(lk.KMeans(1), table).estimates["means"], [[1.5, 39, 1.4]], rtol=1e-3)
    for model, filled in [(lk.Mixture(lk.Categorical(), 1), "female"), (lk.KMeans(1), "1.66")]:
        lk.fit(model, table[:4], columns="sex").save("m.npz")
        written = run("impute", "m.npz", path, "--missing", "9")
        assert written.splitlines()[4].startswith(filled) and run("predict", "m.npz", "data.csv", file=written)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match="Cannot read"):
        lk.read_table(path)


def test_a_sas_transport_file(tmp_path):
    pyreadstat.write_xport(TABLE.mask(TABLE > 4000), tmp_path / "a.xpt")
    pd.testing.assert_frame_equal(lk.read_table(tmp_path / "a.xpt"), TABLE.mask(TABLE > 4000))
