# Sourced by run and test: keeps a virtual environment in step with pyproject.toml, with a driver that works.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
intel_runtime=("intel-opencl-rt==2026.*" "intel-cmplr-lib-rt==2026.*" "tbb==2023.*")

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
    if ! cmp -s "$root/pyproject.toml" "$1/pyproject.toml"; then
        echo "Installing mlgo into $1 ..." >&2
        "$python" -m venv "$1"
        (cd "$root" && "$1/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$2")
        cp "$root/pyproject.toml" "$1/"
    fi
}

# driver FOLDER: where no OpenCL device works, gives that environment Intel's CPU runtime, which runs on any x86-64.
driver() {
    if [ "$(uname -sm)" != "Linux x86_64" ] || "$1/bin/python" "$root/scripts/probe_opencl.py" "$1" &>/dev/null; then
        return
    fi
    echo "No OpenCL device here can build and run a kernel. Installing Intel's CPU runtime (800 MB) into $1 ..." >&2
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${intel_runtime[@]}"
    # pyopencl's loader reads this folder too, so no variable has to be set.
    local vendors
    vendors=$("$1/bin/python" -P -c 'import pyopencl; print(*pyopencl.__path__)')/.libs
    echo "$1/lib/libintelocl.so" >"$vendors/intel.icd"
    rm -f "$vendors/pocl.icd"  # it has just failed, and could still be listed first
}
