"""The home's `.mfd` folder. It holds spooled rows and Dagster's events, so only its owner may look in."""

import stat
from contextlib import suppress
from pathlib import Path

STATE_FOLDER = ".mfd"


def private_state_folder(home: Path) -> Path:
    """Creates the folder, or closes it if everyone may enter it. One that is shared with a group alone stays so."""
    folder = home / STATE_FOLDER
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    if folder.stat().st_mode & stat.S_IRWXO:
        with suppress(PermissionError):  # it is another user's, or on a file system that has no modes
            folder.chmod(stat.S_IRWXU)
    return folder
