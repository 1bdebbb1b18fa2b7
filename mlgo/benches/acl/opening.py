"""What `--acl DIR` holds decides how ACL is timed."""

from mlgo.benches.acl.agent import compiler
from mlgo.benches.acl.agent.bench import AgentBench
from mlgo.benches.acl.programs.bench import ProgramBench, programs_in_folder
from mlgo.benches.acl.shell import Shell, transport
from mlgo.heuristics.dotmlgo.writer import require_ip
from mlgo.options import BenchOptions
from mlgo.timings.bench import Bench


def open_acl_bench(directory: str, options: BenchOptions) -> Bench:
    """`directory` is on the device that `--ssh` or `--adb` names, or else on this one."""
    if options.ip is not None:
        require_ip(options.ip)
    shell = Shell(transport(ssh=options.ssh, adb=options.adb), directory)
    try:
        if compiler.has_agent(shell):
            return AgentBench(shell, f"./{compiler.NAME}", options)
        if programs_in_folder(shell):
            return ProgramBench(shell, options)
        return AgentBench(shell, compiler.compile_once(shell), options)
    except BaseException:
        shell.close()
        raise
