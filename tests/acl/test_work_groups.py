import pytest

from mlgo import MlgoError
from mlgo.acl.files import add_work_groups


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, "lws\na;8;1;1\nb;0;0;0\n"),
        ("", "lws\na;8;1;1\nb;0;0;0\n"),
        ("b;2;2;2", "b;2;2;2\na;8;1;1\n"),
        ("lws wbsm\nz;1;2;3;-1\n", "lws wbsm\nz;1;2;3;-1\na;8;1;1;0\nb;0;0;0;0\n"),
        ("lws\r\nb;2;2;2\r\n", "lws\r\nb;2;2;2\r\na;8;1;1\n"),
    ],
)
def test_rows_are_added_and_none_is_changed(tmp_path, before, after):
    path = tmp_path / "acl_tuner.csv"
    if before is not None:
        path.write_bytes(before.encode())
    add_work_groups(path, {"b": "0;0;0", "a": "8;1;1"})
    assert path.read_bytes().decode() == after


def test_afresh_only_the_given_kernels_change(tmp_path):
    (path := tmp_path / "acl_tuner.csv").write_text("lws\nb;2;2;2\nz;1;1;1\n")
    assert [add_work_groups(path, {"b": "4;1;1"}, afresh=True) for _ in range(2)] == [True, False]
    assert path.read_text() == "lws\nz;1;1;1\nb;4;1;1\n"


def test_another_kind_of_file_is_left_as_it_is(tmp_path):
    (path := tmp_path / "acl_tuner.csv").write_text("m,n,k\n1,2,3\n")
    with pytest.raises(MlgoError, match="line 1"):
        add_work_groups(path, {"a": "8;1;1"})
    assert path.read_text() == "m,n,k\n1,2,3\n"
