"""Scratch folders on the tests' OpenSSH server, as connections."""

import subprocess
import uuid
from pathlib import Path

from metaflow_dagster.metadata.specs import ConnectionSpec
from tests.servers import server


def server_file(name):
    """One of `password`, `user_key`, `host_key.pub` and `files`, the user's own folder."""
    return Path(server("sftp_folder"), name)


def fingerprint(key_file=None):
    """As OpenSSH itself prints it."""
    return subprocess.check_output(["ssh-keygen", "-lf", key_file or server_file("host_key.pub")], text=True).split()[1]


def new_sftp_folder():
    options = {"identity_file": str(server_file("user_key")), "fingerprint": fingerprint()}
    return ConnectionSpec("lake", "sftp", f"{server('sftp')}{server_file('files')}/{uuid.uuid4().hex}", options)
