import pytest

from tests.shapes.workloads import workload_of


@pytest.fixture
def load(tmp_path):
    """The workload of a file with this content."""

    def run(content, name="source", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return workload_of([str(tmp_path / name)], **options)

    return run


@pytest.fixture
def shapes(load):
    """The (m, n, k, b) of a file's problems, in order."""
    return lambda *arguments, **options: [problem.shape for problem in load(*arguments, **options).problems]
