"""The oracle is what Arm's own script wrote for the same files."""

import csv
import json
import re
import shutil

import pytest


def saved(folder):
    def numbers(entry):
        return {key: round(float(value), 9) if "Timer" in key else value for key, value in entry.items()}

    return {
        (file.name, key): value if isinstance(value, str) else sorted(map(numbers, value), key=str)
        for file in folder.glob("*.json")
        for key, value in json.loads(file.read_text()).items()
    }


def logged(folder):
    """strategy -> (best config, votes, deviation)"""
    pattern = r"Best GEMM Config: \[\((\w+)GEMMConfig\((.*)\), (\d+)\)\] with std: (\S+)"
    return {
        name: (",".join(re.findall(r"=(\w+)", config)), int(votes), pytest.approx(float(std)))
        for name, config, votes, std in re.findall(pattern, (folder / "log.txt").read_text())
    }


def printed(done):
    rows = re.findall(r"^(\w+) +\d+ +(\S+) +(\d+) +(\S+)$", done.stdout, re.MULTILINE)
    return {name: (config, int(votes), float(std)) for name, config, votes, std in rows}


@pytest.mark.parametrize(
    ("case", "flags"), [("default", []), ("debug", ["-D"]), ("tolerance_0.1", ["-t", 0.1])]
)
def test_reproduces_arms_script(recordings, tmp_path, mlgo_cli, case, flags):
    done = mlgo_cli("gemm-tuner", "-b", recordings / "results", "-o", "out", *flags)
    assert saved(tmp_path / "out") == saved(recordings / "expected" / case)
    expected = logged(recordings / "expected" / case)
    if case == "tolerance_0.1":  # a tie, which Arm's script gives to whichever file it read first
        expected["ReshapedOnlyRHS"] = ("4,4,4,2,True,False,False", *expected["ReshapedOnlyRHS"][1:])
    assert printed(done) == expected
    votes = re.findall(r"DEBUG:root:(\d\S+), (\d+)", (recordings / "expected" / case / "log.txt").read_text())
    assert set(re.findall(r"^\w+ +(\S+) +(\d+)$", done.stdout, re.MULTILINE)) == set(votes)


def test_reproduces_the_csvs_of_19_11(recordings, tmp_path, mlgo_cli):
    def rows(path):
        header, *body = csv.reader(path.read_text().splitlines())
        return header, sorted((*row[:-1], round(float(row[-1]), 9)) for row in body)

    mlgo_cli("gemm-tuner", "-b", recordings / "converted_19_11", "-o", "out", "--format", "csv")
    for name in "Native", "ReshapedOnlyRHS":
        assert rows(tmp_path / "out" / name) == rows(recordings / "expected" / "converted_19_11" / name)
    assert rows(tmp_path / "out" / "Reshaped")[1] == [
        ("100", "100", "30", "3", "Reshaped", "4-4-4-2-2-True-True-True", 0.69645)
    ]


def test_failed_runs_never_win(recordings, tmp_path, mlgo_cli):
    for folder in "results", "invalid":
        shutil.copytree(recordings / folder, tmp_path / "in" / folder)
    assert "left out: 2" in mlgo_cli("gemm-tuner", "-b", "in", "-o", "out").stdout
    assert saved(tmp_path / "out") == saved(recordings / "expected" / "default")
    assert "holds a time" in mlgo_cli("gemm-tuner", "-b", "in/invalid", fails=True).stderr


def test_quantized_files_the_default_extension_and_the_minimum(recordings, tmp_path, mlgo_cli):
    for folder in "lowp/reshaped", "default_extension":
        shutil.copytree(recordings / folder, tmp_path / "in" / folder)
    done = mlgo_cli("gemm-tuner", "-b", "in", "-o", "out", "--method", "min", "-t", 0)
    assert set(printed(done)) == {"Native", "Reshaped"}
    (entry,) = saved(tmp_path / "out")["gemm_config_reshaped.json", "128,192,256,1,qasymm8"]
    assert (entry["OpenCL_Timer_ms_reshape"], entry["OpenCL_Timer_ms_kernel"]) == (0.0212, 7.1213)
