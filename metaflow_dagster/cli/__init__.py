"""The `mfd` command. It reads arguments and prints results; `Home` does the work."""

import gc
from collections.abc import Sequence

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `mfd` and gives its exit code."""
    try:
        from metaflow_dagster.cli.app import invoke

        return invoke(arguments)
    except KeyboardInterrupt:  # before there is anything to report, or while the first one is reported
        return INTERRUPTED


def program() -> int:
    """The entry point of the `mfd` process: `main`, with less garbage collection.

    Searching the objects of imported modules for garbage takes a tenth of a short run.
    """
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    return code
