import csv
import gzip
import io
import math
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import FormatError, Problem
from mlgo.store.records import Cell, Failure, Fault, Timing
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.tables.timings import format_timings, read_table, read_timings

P = Problem(1, 2, 3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(text, name="t.csv"):
        (folder / name).write_bytes(text.encode())
        return folder / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,b,candidate,time_us\n1,2,3,1,a,1.808\n1,2,3,1,b,1234.5\n",
        "m;n;k;b;candidate;time_us\n1;2;3;1;a;1,808\n1;2;3;1;b;1.234,5\n",
        "m;n;k;b;candidate;time_us\n1;2;3;1;a;1.808\n1;2;3;1;b;1234.5\n",
        "m\tn\tk\tb\tcandidate\ttime_us\n1\t2\t3\t1\ta\t1,808\n1\t2\t3\t1\tb\t1 234,5\n",
        'm,n,k,b,candidate,time_us\n1,2,3,1,a,"1,808"\n1,2,3,1,b,"1234,5"\n',
        "\ufeffRun 4\r\n\r\nTime (µs), Candidate, K, N, M, Status\r\n"
        '1.808, a , 3, 2, 1, OK\r\n"1,234.5", b, 3, 2, 1,\r\n',
    ],
)
def test_a_table_as_people_save_it(saved, text):
    table, remarks = read_table([saved(text)])
    assert table.times == {P: {"a": 1.808, "b": 1234.5}}
    assert ["skipped line 1," in remark for remark in remarks] == [True] * ("Run 4" in text)


def test_other_columns_are_named_with_the_defaults_that_they_may_hide(saved):
    table, remarks = read_table([saved("m,n,k,Heads,config,us\n1,2,3,8,a,5\n")])
    assert table.times == {P: {"a": 5}}
    assert [remark.partition(": ")[2] for remark in remarks] == [
        "read config as candidate, us as time_us.",
        "ignored the column Heads.",
        "took b = 1, dtype = f32, since no column says otherwise.",
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('1,2,3,1,a,"1,808"\n', "line 2: time_us is '1,808'.*decimals or thousands"),
        ("1,2,3,1,a,12,5\n", "line 2: 7 cells"),
        ("1,2,3,1,a,1\n1,2,3,1", "line 3: the candidate is empty"),
        ("1,0,3,1,a,1\n", "line 2: n is '0'"),
        ("", "no timings"),
    ],
)
def test_what_cannot_be_read_says_why(saved, rows, cause):
    with pytest.raises(FormatError, match=f"t.csv.*{cause}"):
        read_timings(saved(f"m,n,k,b,candidate,time_us\n{rows}"))


def test_impossible_times_fail_and_are_reported(saved):
    rows = ["a,0,", "b,-1,", "c,nan,", "d,n/a,ok", "e,inf,", "f,,crashed", "g,5,flaky"]
    cells, remarks = read_timings(
        saved("m,n,k,candidate,time_us,status\n" + "".join(f"1,2,3,{r}\n" for r in rows))
    )
    assert [cell.result.fault for cell in cells] == [Fault.RUN] * 5 + [Fault.CRASH, Fault.RUN]
    assert "lines 2, 3, 4, 5, 6: taken as failed" in remarks[0]
    assert "line 8" in remarks[1]


def test_repeats_give_their_median_across_files(saved):
    header = "m,n,k,candidate,time_us\n"
    first = saved(header + "1,2,3,a,0\n1,2,3,a,90\n1,2,3,b,0\n", "first.csv")
    second = saved(header + "1.0,2,3,a,10\n1,2,3,a,0\n1,2,3,a,20\n")
    assert read_table([first, second])[0].times == {P: {"a": 20, "b": math.inf}}


@given(
    st.one_of(
        st.text(st.characters(exclude_categories=["Cs", "Cf", "Zs"]), min_size=1),
        st.text("='+-@ \t\r\n\",;#a", min_size=1),
    ),
    st.floats(min_value=1e-9, max_value=1e30),
)
def test_any_label_round_trips_and_stays_text(saved, label, time_us):
    label = unicodedata.normalize("NFC", label)
    cells = [
        Cell(P, label, Timing(time_us)),
        Cell(Problem(4, 5, 6, b=7, dtype="f16"), label, Failure(Fault.BUILD)),
    ]
    text = format_timings(cells)
    assert read_timings(saved(text)) == (cells, [])
    assert all(row["candidate"][0] not in "=+-@\t\r" for row in csv.DictReader(io.StringIO(text, newline="")))


def test_dump_writes_what_the_store_holds(mlgo_cli, tmp_path):
    assert "there is no store" in mlgo_cli("dump", fails=True).stderr
    with Store(tmp_path / "timings.db", write=True) as store:
        old, new = (store.register(Setup("table", "", "", name, "")) for name in ("old", "new"))
        store.add(old, [Cell(P, "x", Timing(9.0))])
        store.add(new, [Cell(P, "=a", Timing(1.25)), Cell(P, "b", Failure(Fault.TIMEOUT))])
    header = "m,n,k,b,dtype,candidate,time_us,status\n"
    assert mlgo_cli("dump").stdout == header + "1,2,3,1,f32,'=a,1.25,ok\n1,2,3,1,f32,b,,timed-out\n"
    mlgo_cli("dump", "--setup", old, "-o", "old.csv.gz")
    assert (
        gzip.decompress((tmp_path / "old.csv.gz").read_bytes()).decode() == header + "1,2,3,1,f32,x,9.0,ok\n"
    )
    assert "not a timing table" in mlgo_cli("dump", "-o", "timings.db", fails=True).stderr


@pytest.mark.parametrize(
    ("header", "row", "keys", "shape"),
    [
        ("Seq;causal;dtype;kernel;us;tflops", "1 024;TRUE;f16;a;1,5;3,5", (), {"Seq": 1024, "causal": True}),
        ("layout,n,candidate,time_us", "nt,0,a,1.5", (), {"layout": "nt", "n": 0}),
        ("m,n,k,pad,candidate,time_us", "1,2,3,4,a,1.5", (), {"m": 1, "n": 2, "k": 3, "b": 1}),
        ("m,n,k,batch,candidate,time_us", "1,2,3,-4,a,1.5", ("k", "batch"), {"k": 3, "batch": -4}),
        (
            "m,n,k,pad,dtype,candidate,time_us,status",
            "1,2,3,4,f32,a,1.5,ok",
            (),
            {"m": 1, "n": 2, "k": 3, "pad": 4},
        ),
    ],
)
def test_a_tables_keys_are_named_or_stand_before_the_candidate(tmp_path, header, row, keys, shape):
    (tmp_path / "t.csv").write_text(f"A title\n\n{header}\n{row}\n")
    (cell,), _ = read_timings(tmp_path / "t.csv", keys)
    assert (cell.problem.values, cell.candidate, cell.time_us) == (shape, "a", 1.5)


def test_repeats_that_an_ignored_column_tells_apart_get_a_remark(tmp_path):
    (tmp_path / "t.csv").write_text("m,n,k,threads,host,candidate,time_us\n8,8,8,1,x,a,2\n8,8,8,2,x,a,3\n")
    _, remarks = read_timings(tmp_path / "t.csv")
    assert re.search("rows that differ in threads were taken for repeats.*--keys", " ".join(remarks))
