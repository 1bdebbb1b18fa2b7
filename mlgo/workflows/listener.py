"""How a workflow tells its caller what is happening."""

from mlgo.collect.summary import Progress, Summary


class Listener:
    """This one ignores everything. On a farm its methods are called from a thread for each setup."""

    def say(self, remark: str) -> None:
        """A line that the user should see now."""

    def warn(self, warning: str) -> None:
        """Something may spoil the result, and the work goes on."""

    def detail(self, remark: str) -> None:
        """A line for whoever wants to follow the work."""

    def progress(self, progress: Progress) -> None:
        """Called a few times a second while cells are measured."""

    def collected(self, summary: Summary) -> None:
        """One setup's collection has ended."""


SILENT = Listener()
