"""What the sensor remembers between ticks: a few values for each table, and none for a file."""

from datetime import datetime

from pydantic import BaseModel, ValidationError


class Cursor(BaseModel):
    # What each table's seeds and files were when a run was last asked for, and what they are turning into.
    seen: dict[str, str] = {}
    changing: dict[str, tuple[str, float]] = {}

    # The last leading run that has been followed up: its id in storage, and when it was created.
    last_run: tuple[int, float] | None = None
    # A run that was asked for and has not turned up yet.
    requested: set[str] = set()
    requested_at: float = 0

    due: set[str] = set()  # work that a run left, to be taken up at once
    retry: set[str] = set()  # work that failed, to be tried again at `retry_at`
    retry_at: float = 0
    failures: int = 0
    read_after: datetime | None = None  # set if the failed run was to read databases

    held: set[str] = set()
    waiting: set[str] = set()  # can load only after another table has
    failed_keys: list[str] = []  # the batches in which that happened
    stale_at: dict[str, float] = {}  # when to run a table so that its check can fail

    settled: str = ""  # the mark that `accept`, `skip` or `reload` last left
    unharvested: str = ""  # the new values of {table} for which a harvest was last asked
    problems: str = ""  # the broken seeds that on_failure was last told of

    @classmethod
    def read(cls, text: str | None) -> "Cursor":
        """A cursor that was reset or edited costs one run with nothing to load."""
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError:
            return cls()

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def forget_all_but(self, tables: set[str]) -> None:
        for names in (self.requested, self.due, self.retry, self.held, self.waiting):
            names.intersection_update(tables)
        for values in (self.seen, self.changing, self.stale_at):
            for name in set(values) - tables:
                del values[name]
