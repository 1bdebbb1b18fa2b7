"""ACL's five benchmark programs, and the arguments that each release of them takes."""

from dataclasses import dataclass

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import Problem

# By strategy, and whether it is quantized. There is none for quantized native.
PROGRAMS = {
    (Strategy.NATIVE, False): "benchmark_cl_gemm_native",
    (Strategy.RESHAPED_ONLY_RHS, False): "benchmark_cl_gemm_reshaped_rhs_only",
    (Strategy.RESHAPED, False): "benchmark_cl_gemm_reshaped",
    (
        Strategy.RESHAPED_ONLY_RHS,
        True,
    ): "benchmark_cl_gemmlowp_reshaped_rhs_only_fused_output_stage_fixedpoint",
    (Strategy.RESHAPED, True): "benchmark_cl_gemmlowp_reshaped",
}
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
