"""Tables in CSV, TSV and Parquet files, and columns that are skewed."""

import csv
import io

import duckdb
import numpy as np
import pytest

from nni_nads import Detector
from nni_nads.data.layouts import open_normal
from nni_nads.data.reader import open_data
from nni_nads.data.reading import learned_knees
from nni_nads.errors import NadsError

ROWS = [[1.5, -2.0], [300.0, 4.25]]


def values(source):
    return source.read(range(len(source)), source.shape).values.tolist()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "flow,heat\n1.5,-2\n300,4.25\n"),
        ("b [1].CSV", "\ufeffflow;heat\r\n1.5;-2\r\n3e2;4.25\r\n\r\n"),
        ("c.tsv", 'flow\t"heat"\n1.5\t-2\n"300"\t4.25'),
        ("pandas.csv", ",flow,heat,\n0,1.5,-2,\n1,300,4.25,\n"),
        ("d.csv", "at,flow,heat\n2026-01-02 08:00:00,1.5,-2\n2026-01-02 08:00:01,300,4.25\n"),
    ],
)
def test_a_table_gives_its_numbers_and_its_names(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    source = open_data(tmp_path / name)
    assert (values(source), source.learn_reading().columns) == (ROWS, ("flow", "heat"))


def test_parquet_and_a_table_without_a_header(tmp_path):
    (plain := tmp_path / "plain.csv").write_text("1.5,-2\n300,4.25\n")
    assert values(source := open_data(plain)) == ROWS and source.learn_reading().columns is None
    duckdb.read_csv(str(plain), header=False, names=["flow", "heat"]).to_parquet(
        str(tmp_path / "a.parquet")
    )
    assert values(source := open_data(tmp_path / "a.parquet")) == ROWS
    assert source.learn_reading().columns == ("flow", "heat")


def test_text_is_named_and_can_be_left_out_and_an_empty_cell_spoils_only_its_row(tmp_path):
    (path := tmp_path / "a.csv").write_text("line,flow,heat\nleft,1.5,-2\nright,NA,4\nleft,3,\n")
    with pytest.raises(NadsError, match="column 'line' has 'left'"):
        open_data(path).learn_reading()
    numbers, errors = open_normal(path, ["line"]).read(range(3), (2,))
    assert numbers[0].tolist() == ROWS[0] and "'flow'" in errors[1] and "'heat'" in errors[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"flow,heat\n", "no rows"),
        (b"flow;heat\n1,5;2,25\n3,5;4,5\n", "column 'flow' has '1,5'"),
        ("flow,\xb0C\n1,2\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_what_is_no_table_of_numbers_is_refused(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(NadsError, match=message):
        open_data(tmp_path / "a.csv").learn_reading()


def amounts(count, seed, fault=0.0):
    """Three log-normal columns and a normal one, which all follow one cause."""
    rng = np.random.default_rng(seed)
    logs = 2 * rng.normal(size=(count, 1)) + 0.1 * rng.normal(size=(count, 4))
    logs[:, 0] += fault
    return np.c_[np.exp(logs[:, :3]), logs[:, 3]]


def test_only_skewed_columns_get_a_log_scale():
    rng = np.random.default_rng(0)
    others = [rng.random(500), rng.integers(5, size=500), 1e3 + rng.normal(size=500)]
    knees = learned_knees(np.c_[amounts(500, 0), np.transpose(others)])
    assert [knee > 0 for knee in knees] == [True] * 3 + [False] * 4
    assert learned_knees(np.transpose(others)) is None


def test_faults_in_skewed_columns_are_found_by_name_in_any_order(tiny, nads, tmp_path):
    np.savetxt(tmp_path / "good.csv", amounts(400, 0), delimiter=",", header="a,b,c,d", comments="")
    detector = Detector(**tiny, out=tmp_path / "run").fit(tmp_path / "good.csv")
    new = np.r_[amounts(100, 1), amounts(100, 2, fault=-1.5)]
    is_flagged = detector.predict(new) == -1
    assert is_flagged[:100].mean() < 0.15 and is_flagged[100:].mean() > 0.9

    lines = ["d,note,c,b,a", *(f"{d},fine,{c},{b},{a}" for a, b, c, d in new)]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    code, out, messages = nads("score", tmp_path / "run", tmp_path / "new.csv")
    assert code == 0, messages
    rows = csv.DictReader(io.StringIO(out))
    assert [row["outlier"] == "1" for row in rows] == is_flagged.tolist()
    (tmp_path / "new.csv").write_text("a,b,c,e\n1,1,1,0\n")
    assert "the column 'd'" in nads("score", tmp_path / "run", tmp_path / "new.csv")[2]
