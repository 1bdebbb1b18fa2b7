"""The arguments that each release of ACL's benchmark programs takes."""

from dataclasses import dataclass

from mlgo.acl.files import PROGRAMS
from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import Problem

# The first iteration tunes the work-group size and is not reported, so this gives five samples.
_ITERATIONS = 6


@dataclass(frozen=True, slots=True)
class Dialect:
    """A program skips an argument that it does not know, and would then time something else."""

    since: tuple[int, int]
    typed: bool  # takes --type and the image flag
    tuner_mode: bool


DIALECTS = Dialect((21, 5), True, True), Dialect((20, 8), True, False), Dialect((0, 0), False, False)


def program(strategy: Strategy, dtype: str) -> str | None:
    return PROGRAMS.get((strategy, dtype == "qasymm8"))


def command(problem: Problem, config: Config, dialect: Dialect) -> list[str]:
    """All but the name of the result file. Nothing is left to a default: the image flag's is 1."""
    quantized = problem.dtype == "qasymm8"
    takes_image = dialect.typed and not quantized
    leaf = config.leaf if takes_image or config.strategy is Strategy.NATIVE else config.leaf[:-1]
    arguments = [str(number) for number in (*problem.shape, *leaf)]
    if dialect.typed:
        arguments.append(f"--type={problem.dtype}")
    if dialect.tuner_mode:
        arguments.append("--tuner-mode=rapid")
    return [
        f"./{PROGRAMS[config.strategy, quantized]}",
        f"--example_args={','.join(arguments)}",
        f"--iterations={_ITERATIONS}",
        "--instruments=OPENCL_TIMER_MS",
    ]
