"""Compiles the agent against an installation of ACL: a package's prefix, an unpacked release or a build."""

import hashlib
import shlex
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from mlgo.acl.advice import USE_THE_AGENT
from mlgo.benches.acl.shell import Shell, cache_folder
from mlgo.errors import MlgoError

NAME = "mlgo-agent"

_COMPILE_S = 900  # a small board takes minutes
_COMPILER = "${CXX:-c++}"  # unquoted, since it may hold flags
_INCLUDE_FOLDERS = ". include include/*"
_LIBRARY_FOLDERS = ". lib lib64 lib/* build build/*"
_ANY_HEADER = "arm_compute/runtime/CL/CLScheduler.h"
_MLGO_HEADER = "arm_compute/runtime/CL/CLGEMMHeuristicsHandle.h"
_INSTALL = "On Debian 13 or later: apt install libarm-compute-dev, and give --acl /usr"


@dataclass(frozen=True, slots=True)
class _Installation:
    """Where ACL's parts are, within the shell's folder."""

    include: str
    libraries: list[str]  # those with OpenCL, the shared ones first; a release has one for each processor


@cache
def sources() -> dict[str, str]:
    found = files(__package__).joinpath("source").iterdir()
    return dict(sorted((file.name, file.read_text("utf-8")) for file in found))


@cache
def version() -> str:
    """A digest of the agent's sources, so that there is no number to forget."""
    return _digest(*sources().values())


def has_agent(shell: Shell) -> bool:
    return bool(shell.ask(f"[ -f {NAME} ] && echo yes"))


def compile_once(shell: Shell) -> str:
    """The path of the agent for the shell's folder. It is compiled again only if it or ACL has changed."""
    installation = _find(shell)
    state = shell.ask(f"pwd; ls -lnL {shlex.join(installation.libraries)}")
    path = f"{cache_folder(shell)}/{NAME}-{_digest(version(), state)}"
    if not shell.ask(f"[ -x {shlex.quote(path)} ] && echo yes"):
        _compile(shell, installation, path)
    return path


def compile_to(shell: Shell, path: str) -> list[str]:
    """Compile the agent to `path`, and return the shared libraries of ACL's that it needs."""
    if not (library := _compile(shell, _find(shell), path)).endswith(".so"):
        return []
    core = f"{library.rpartition('/')[0]}/libarm_compute_core.so"
    return [library, core] if shell.ask(f"[ -f {shlex.quote(core)} ] && echo yes") else [library]


def _find(shell: Shell) -> _Installation:
    def existing(folders: str, name: str, test: str = '[ -f "$path" ]') -> list[str]:
        paths = " ".join(f"{folder}/{name}" for folder in folders.split())
        return shell.ask(f'for path in {paths}; do {test} && echo "$path"; done').splitlines()

    def libraries(test: str) -> list[str]:
        names = "libarm_compute.so", "libarm_compute-static.a", "libarm_compute.a"
        return [path for name in names for path in existing(_LIBRARY_FOLDERS, name, test)]

    where = f"--acl {shell.directory}"
    headers, built = existing(_INCLUDE_FOLDERS, _ANY_HEADER), libraries('[ -f "$path" ]')
    if not headers and existing(".", "benchmark_cl_gemm*"):
        raise MlgoError(
            f"{where}: that folder holds ACL's benchmark programs, which cannot time ACL's own choice, and "
            f"so cannot show that a file is faster than none. {USE_THE_AGENT}"
        )
    if not (headers or built):
        raise MlgoError(
            f"{where}: that folder on the device has no installation of ACL, and no {NAME}. {_INSTALL}"
        )
    if not headers:
        raise MlgoError(
            f"{where}: ACL's library is there, but not its headers. Name the folder that holds both, or "
            f"compile the agent elsewhere with `mlgo agent`. {_INSTALL}"
        )
    if not existing(_INCLUDE_FOLDERS, _MLGO_HEADER):
        raise MlgoError(f"{where}: this ACL is older than 21.02, so it reads no .mlgo file. {_INSTALL}")
    if not built:
        raise MlgoError(
            f"{where}: ACL's headers are there, but no libarm_compute. Build it first. {_INSTALL}"
        )
    if not (with_opencl := libraries('grep -q CLScheduler "$path"')):
        raise MlgoError(
            f"{where}: this ACL was built without OpenCL. Use a release whose name has cpu-gpu or cl in it, "
            f"or build it with opencl=1. {_INSTALL}"
        )
    return _Installation(headers[0].removesuffix(f"/{_ANY_HEADER}"), with_opencl)


def _compile(shell: Shell, installation: _Installation, path: str) -> str:
    if not shell.ask(f'set -- {_COMPILER}; command -v "$1"'):
        raise MlgoError(
            f"there is no C++ compiler ({shell.ask(f'echo {_COMPILER}')}) to compile the agent with. "
            "Install one (apt install g++) or set CXX; or compile it on another machine with `mlgo agent`, "
            "copy it to a folder on the device, and give that as --acl"
        )
    for name, text in sources().items():
        shell.ask(f'printf %s {shlex.quote(text)} >"$scratch/{name}"')
    include = shlex.quote(installation.include)
    compiled = shell.script(
        f"{_COMPILER} -std=c++17 -O1 -w -pthread -DMLGO_AGENT_VERSION='\"{version()}\"' -I{include} "
        f'-I{include}/include $CXXFLAGS -c "$scratch/main.cpp" -o "$scratch/main.o"',
        _COMPILE_S,
    )
    causes = [compiled.output]
    if compiled.status == 0:
        for library in installation.libraries:
            linked = shell.script(_link(library, path), _COMPILE_S)
            if linked.status == 0:
                return library
            causes.append(linked.output)
    raise MlgoError(
        f"the agent does not compile against {shell.directory}. It needs C++17, as from g++ 9, and takes "
        "CXX, CXXFLAGS and LDFLAGS from the environment. The compiler "
        f"said:\n{next(filter(None, causes), '')[:1500]}"
    )


def _link(library: str, path: str) -> str:
    """The script that links the agent, which appears whole or not at all."""
    folder, target = shlex.quote(library.rpartition("/")[0]), shlex.quote(path)
    shared = library.endswith(".so")
    # Up to 23.11, part of ACL was in a second library.
    core = f"{folder}/libarm_compute_core{'.so' if shared else '-static.a'}"
    inputs = (
        f'-L{folder} -larm_compute ${{core:+-larm_compute_core}} -Wl,-rpath,"$PWD"/{folder}'
        if shared
        else f'{shlex.quote(library)} ${{core:+"$core"}}'
    )
    return (
        f'core={core}; [ -f "$core" ] || core=; draft={target}.$$\n'
        f'{_COMPILER} "$scratch/main.o" {inputs} -pthread -ldl $LDFLAGS -o "$draft" &&\n'
        f'mv -f "$draft" {target}'
    )


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]
