import gzip
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import FormatError, Problem
from mlgo.store.records import Usage
from mlgo.tables.shapes import format_shapes, parse_shapes, read_shapes

BOTH = [Problem(3136, 64, 576), Problem(1, 1024, 64, b=12)]


def parse(text):
    return parse_shapes("shapes.csv", text.encode() if isinstance(text, str) else text)[0]


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,b\n3136,64,576,1\n1,1024,64,12\n",
        "\ufeffm,n,k,b\r\n3136,64,576,1\r\n1,1024,64,12",
        "m,n,k,b\r3136,64,576,1\r1,1024,64,12\r",
        "m;n;k;b\n3136,0;64,0;576;1\n1;1024;64;12\n",
        "sep=;\nm;n;k;b\n3.136;64;576;1\n1;1.024;64;12\n",
        "m\tn\tk\tb\n3136\t64\t576\t\n1\t1024\t64\t12\n",
        "M, N, K, B\n3136, 64, 576, 1\n1 , 1024 , 64 , 12\n",
        "M     N     K    B\n3136  64    576  1\n1     1024  64   12\n",
        'Batch,note,K,M,N\n1,"a, b",576,3136,64\n12,,64,1,1024\n',
        "name,m,n,k,b\n#1,3136.0,64.0,576.0,1.0\n#2,1.000,1.024e3,64,12\n",
        "Sizes of M N K, 2024\n,,,\nm,n,k,b\n\n3136,64,576\n,,,\n# next\nm,n,k,b\n1,1024,64,12,,\n\n",
        'm,n,k,b\n"3,136",64,576,1\n1,"1,024",64,12\n',
        "3136,64,576,1\n1,1024,64,12\n",
        "My shapes\n#64,64,64,1\n3136;64;576\n1;1024;64;12\n",
        "m\tn\tk\tb\tname\r\n3136\t64\t576\t1\tcafé\r\n1\t1024\t64\t12\t\r\n".encode("utf-16"),
        "| m | n | k | b |\n| ---: | ---: | --- | --- |\n| 3136 | 64 | 576 | 1 |\n| 1 | 1024 | 64 | 12 |\n",
    ],
)
def test_a_file_as_people_save_it(text):
    assert list(parse(text)) == BOTH


def test_types_in_any_spelling_and_equal_rows_merge():
    text = "m,n,k,Data Type,count,name\n1,2,3,float32,2,a\n1,2,3,FP16,,b\n1,2,3,,3,c\n1,2,3,UINT8,1,\n"
    assert parse(text) == {
        Problem(1, 2, 3): Usage(5, ("a", "c")),
        Problem(1, 2, 3, dtype="f16"): Usage(1, ("b",)),
        Problem(1, 2, 3, dtype="qasymm8"): Usage(),
    }


@pytest.mark.parametrize(
    "size", ["0", "-3", "2.5", "2.500", "", "many", "nan", "1e999", "4294967296", "#REF!"]
)
@pytest.mark.parametrize(("above", "line"), [("title\nm,n,k\n1,1,1\n\n", 5), ("", 1)])
def test_a_bad_dimension_names_its_row(size, above, line):
    with pytest.raises(FormatError, match=rf"shapes.csv, line {line}: m is .*whole number"):
        parse(f"{above}{size},8,8\n4,4,4\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("m,n,k\n", "no shapes"),
        ("n,m,depth\n1,2,3\n", "no column k"),
        ("rows,cols,depth\n1,2,3\n", "has no header"),
        ("m,n,k,M\n1,2,3,4\n", "two columns are named m"),
        ("m,n,k\n1,024,2,3\n", "line 2: 4 cells under 3 columns"),
        ("m;n;k\n64.000;2;3\n", "decimals or thousands"),
        ('m,n,k,name\n1,2,3,"a\n4,5,6,b\n', "unbalanced quotes"),
        ("m,n,k,dtype\n1,2,3,16\n", "line 2: the dtype is '16', but must be one word"),
        ("m,n,k\n1,2,3\n".encode("utf-16")[:-1], "not UTF-16.*CSV UTF-8"),
        ("m,n,k,name\n1,2,3,层\n".encode("gbk"), "line 2: .* another encoding"),
        (b"PK\3\4...", "workbook"),
        pytest.param("m,n,k\n" + "," * 200_000, "longer than the limit", id="long line"),
    ],
)
def test_what_cannot_be_read_says_why(text, cause):
    with pytest.raises(FormatError, match=f"^shapes.csv.*{cause}"):
        parse(text)


def test_gzip_is_read_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("mlgo.tables.reader.MAX_BYTES", 1 << 20)
    path = tmp_path / "shapes.csv.gz"
    path.write_bytes(whole := gzip.compress(b"m,n,k\n1,2,3\n"))
    assert list(read_shapes(path)) == [Problem(1, 2, 3)]
    for data, cause in (
        (whole[:-9], "truncated"),
        (gzip.compress(bytes(2 << 20)), "expands past the limit of 1 MiB"),
    ):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=f"shapes.csv.gz.*{cause}"):
            read_shapes(path)


def test_a_name_stays_text_in_a_spreadsheet():
    problems = {Problem(1, 2, 3): Usage(2, ("=1+1", "b"))}
    assert format_shapes(problems) == "m,n,k,b,dtype,count,name\n1,2,3,1,f32,2,'=1+1 | b\n"
    assert parse(format_shapes(problems)) == problems


@given(st.text("mnkb,;\t \n\r\"'#.019e-", max_size=40), st.sampled_from(["", "m,n,k\n", "m;n;k\n"]))
def test_any_text_is_read_or_refused(text, header):
    try:
        problems = parse(header + text)
    except FormatError:
        return
    assert problems
    assert all(min(problem.shape) >= 1 for problem in problems)


def test_reading_shapes_loads_no_heavy_library():
    code = "import sys, mlgo.tables.shapes; sys.exit(bool({'numpy', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
