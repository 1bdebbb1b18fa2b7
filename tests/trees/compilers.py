"""Runs C or C++ that includes an exported pick.h, under the strictest warnings."""

import shutil
import subprocess

import pytest

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Wdouble-promotion", "-Werror"]
COMPILERS = {"C99": ["cc", "-std=c99", "-O1"], "C++": ["c++", "-x", "c++", "-std=c++11"]}


def c_output(folder, language, body, given=""):
    compiler = COMPILERS[language]
    if not shutil.which(compiler[0]):
        pytest.skip(f"there is no {compiler[0]} to compile {language}")
    includes = '#include "pick.h"\n#include "pick.h"\n#include <stdio.h>\n'
    (folder / "main.c").write_text(f"{includes}int main(void) {{ {body} return 0; }}\n")
    subprocess.run([*compiler, *STRICT, "main.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], input=given.encode(), capture_output=True, check=True).stdout
