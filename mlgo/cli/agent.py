"""`mlgo agent`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo.cli.output import next_step, print_text
from mlgo.files import Kind, require_outputs


def command(
    acl: Annotated[str, Option("--acl", metavar="DIR", help="An installation of ACL, built for the device.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The program to write.")] = Path(
        "mlgo-agent"
    ),
) -> None:
    """Compile the agent that times ACL, with $CXX, for a device that has no compiler.

    For a phone, set CXX="aarch64-linux-android30-clang++ -static-libstdc++". CXXFLAGS and LDFLAGS are used
    too. Where the device has a compiler, `--acl DIR` does this by itself.

    Example: mlgo agent --acl ComputeLibrary
    """
    from mlgo.benches.opening import compile_agent

    require_outputs((output, Kind.PROGRAM))
    library = compile_agent(acl, output)
    needed = f", with {library}* beside it" if library.endswith(".so") else ""
    print_text(f"Wrote {output}. Copy it to a folder on the device under the name mlgo-agent{needed}.")
    folder = "/data/local/tmp/mlgo"
    next_step(
        f"adb push {shlex.quote(str(output))} {folder}/mlgo-agent; mlgo tune NETWORK --acl {folder} --adb "
        "SERIAL"
    )
