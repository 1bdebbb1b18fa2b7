# Sourced by run and test: checks the machine, and keeps a virtual environment in step with pyproject.toml.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

missing() {
    echo "error: $1 is missing. On Debian or Ubuntu: sudo apt install $2" >&2
    exit 1
}

find_python() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    missing "Python 3.11 or later" python3
}

# environment FOLDER REQUIREMENT
environment() {
    find_python
    "$python" -c 'import venv, ensurepip' 2>/dev/null || missing "Python's venv module" "$python-venv"
    command -v ld >/dev/null || missing "The linker ld, which the CPU's OpenCL driver runs," binutils
    if ! cmp -s "$root/pyproject.toml" "$1/pyproject.toml"; then
        echo "Installing mlgo into $1 ..." >&2
        "$python" -m venv "$1"
        (cd "$root" && "$1/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$2")
        cp "$root/pyproject.toml" "$1/"
    fi
}
