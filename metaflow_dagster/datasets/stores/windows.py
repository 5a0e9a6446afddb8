"""A file's time of last change on Windows, where Python's `st_ctime` is the time of its creation."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pywintypes  # type: ignore[import-untyped]
import win32file  # type: ignore[import-untyped]

_READ_ATTRIBUTES = 0x80  # granted even while another program has the file to itself
_SHARE_ALL = 0x7  # reading, writing and deleting
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def change_time_ns(path: str | Path) -> int:
    """Gives the time in nanoseconds since 1970, or 0 if the file is gone or its file system keeps no such time."""
    try:
        handle = win32file.CreateFile(str(path), _READ_ATTRIBUTES, _SHARE_ALL, None, win32file.OPEN_EXISTING, 0, None)
        try:
            changed: datetime = win32file.GetFileInformationByHandleEx(handle, win32file.FileBasicInfo)["ChangeTime"]
        finally:
            handle.Close()
    except pywintypes.error:
        return 0
    return max((changed - _EPOCH) // timedelta(microseconds=1), 0) * 1000
