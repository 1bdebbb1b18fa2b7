"""What is wrong with an installation is told before anything is compiled. These need no ACL."""

import pytest

from mlgo import MlgoError
from mlgo.benches.opening import open_bench
from mlgo.options import BenchOptions

OLD = {"include/arm_compute/runtime/CL/CLScheduler.h": ""}
HEADERS = OLD | {"include/arm_compute/runtime/CL/CLGEMMHeuristicsHandle.h": ""}
LIBRARY = {"lib/arm64-v8a-neon-cl/libarm_compute.so": "CLScheduler"}
NEON = {"lib/arm64-v8a-neon/libarm_compute.so": "NEScheduler"}
PROGRAMS = {"benchmark_cl_gemm_reshaped_rhs_only": ""}


@pytest.mark.parametrize(
    ("files", "compiler", "message"),
    [
        ({}, "true", "no installation of ACL.*apt install libarm-compute-dev"),
        (PROGRAMS, "true", "benchmark programs.*`mlgo tune NETWORK --acl DIR`"),
        (PROGRAMS | LIBRARY, "true", "benchmark programs.*`mlgo tune NETWORK --acl DIR`"),
        (LIBRARY, "true", "not its headers.*`mlgo agent`"),
        (OLD | LIBRARY, "true", "older than 21.02"),
        (HEADERS, "true", "no libarm_compute"),
        (HEADERS | NEON, "true", "without OpenCL.*opencl=1"),
        (
            HEADERS | NEON | LIBRARY,
            "absent++ -O2",
            r"no C\+\+ compiler \(absent.*apt install g\+\+.*`mlgo agent`",
        ),
        (HEADERS | LIBRARY, "cat --bad-flag", r"(?s)does not compile.*bad-flag"),
        ({"mlgo-agent": "#!/bin/sh\necho an old one; exit 2"}, "true", "an old one.*`mlgo agent`"),
    ],
)
def test_names_the_cause_and_the_way_out(board, tmp_path, monkeypatch, files, compiler, message):
    folder = tmp_path / "it's `acl`"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(MlgoError, match=message):
        open_bench(BenchOptions(acl=str(folder)))
