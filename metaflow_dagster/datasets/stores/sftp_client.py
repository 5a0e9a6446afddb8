"""One SSH connection to an SFTP server: its host key, its login, and its failures in words that are safe to show."""

import logging
import posixpath
import weakref
from collections.abc import Callable
from pathlib import Path
from threading import RLock
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import paramiko
from paramiko.hostkeys import InvalidHostKey
from paramiko.pkey import UnknownKeyType

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import ConnectionSpec

Result = TypeVar("Result")

_CONNECT_SECONDS = 15
_READ_SECONDS = 120
_KEEPALIVE_SECONDS = 30
_FAILURES = (paramiko.SSHException, paramiko.SFTPError, OSError, EOFError)

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or it prints a traceback beside our message


class SftpClient:
    """Connects when it is first used, and again if the server has hung up. Threads take turns."""

    def __init__(self, connection: ConnectionSpec) -> None:
        self._connection, self._url = connection, urlsplit(connection.url)
        self._options = {name: str(value) for name, value in connection.options.items()}
        folder = unquote(self._url.path) or "/~"
        self._root = f".{folder[2:]}" if folder == "/~" or folder.startswith("/~/") else folder
        self._sftp: paramiko.SFTPClient | None = None
        self._refusal: str | None = None
        self._lock = RLock()

    def remote(self, path: str) -> str:
        """Gives the path as the server knows it."""
        return posixpath.join(self._root, path)

    def place(self, path: str) -> str:
        folder = posixpath.join(unquote(self._url.path) or "/~", path)
        return f"sftp://{self._url.netloc.rpartition('@')[2]}{folder}"

    def call(self, action: str, path: str, request: Callable[[paramiko.SFTPClient], Result]) -> Result:
        """Makes a request. If it fails, `action` and `path` go into the message."""
        with self._lock:
            sftp = self._session()
            try:
                return request(sftp)
            except UnicodeDecodeError:
                reason = "a name in it is not valid UTF-8. Rename that file"
            except _FAILURES as error:
                reason = f"{self._reason(error)}. Check the server, and the user's permissions there"
                if not isinstance(error, PermissionError):  # an answer may still be on its way
                    sftp.close()
        raise Unavailable(f"Cannot {action} {self.place(path)} in connection '{self._connection.name}': {reason}.")

    def _session(self) -> paramiko.SFTPClient:
        """Gives an open session. A failed login is not tried again, since servers lock an account out for that."""
        channel = self._sftp.get_channel() if self._sftp else None
        if self._refusal is None and (channel is None or channel.closed):
            try:
                self._sftp = self._connect()
            except Exception as error:  # paramiko's errors share no base class
                self._refusal = f"Cannot open connection '{self._connection.name}': {self._connect_failure(error)}"
        if self._refusal:
            raise Unavailable(self._refusal)
        assert self._sftp
        return self._sftp

    def _connect(self) -> paramiko.SFTPClient:
        password = self._options.get("password", unquote(self._url.password or "")) or None
        key = self._private_key()
        if not (password or key):
            raise Unavailable("it has no password and no identity_file. Set one in its options in settings.toml.")
        client = paramiko.SSHClient()
        weakref.finalize(self, client.close)
        client.set_missing_host_key_policy(_RequireFingerprint(self._options.get("fingerprint", "")))
        if "fingerprint" not in self._options:
            self._load_known_hosts(client)
        client.connect(
            self._url.hostname or "",
            self._url.port or 22,
            unquote(self._url.username or ""),
            password,
            key,
            timeout=_CONNECT_SECONDS,
            channel_timeout=_CONNECT_SECONDS,
            allow_agent=False,
            look_for_keys=False,
        )
        sftp = client.open_sftp()
        channel = sftp.get_channel()
        assert channel
        channel.settimeout(_READ_SECONDS)
        channel.get_transport().set_keepalive(_KEEPALIVE_SECONDS)
        return sftp

    def _private_key(self) -> paramiko.PKey | None:
        if not (file := self._options.get("identity_file")):
            return None
        try:
            passphrase = self._options.get("passphrase", "").encode() or None
            return paramiko.PKey.from_path(file, passphrase)  # type: ignore[arg-type]  # it needs bytes
        except (OSError, ValueError, TypeError, paramiko.SSHException, UnknownKeyType) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is no private key, or its passphrase differs"
        raise Unavailable(
            f"the identity_file {file} cannot be read: {reason}. Give a private key in OpenSSH's format, and its "
            "passphrase if it has one."
        )

    def _load_known_hosts(self, client: paramiko.SSHClient) -> None:
        file = self._options.get("known_hosts")
        try:
            client.load_system_host_keys(file)  # with None: ~/.ssh/known_hosts, if there is one
        except (OSError, ValueError, InvalidHostKey):
            raise Unavailable(
                f"{file or Path('~/.ssh/known_hosts')} cannot be read, or has a line that is not a plain host key. "
                "Set known_hosts to another file, or set fingerprint, in the connection's options."
            ) from None

    def _connect_failure(self, error: Exception) -> str:
        if isinstance(error, Unavailable):
            return str(error)
        if isinstance(error, paramiko.BadHostKeyException):
            return _wrong_key_message(error.key, "the one in known_hosts", "replace its line there")
        if isinstance(error, paramiko.AuthenticationException):
            return "the server refused the login. Check the user, and the password or identity_file, in settings.toml."
        return f"{self._reason(error)}. Check the server, and the url in settings.toml."

    def _reason(self, error: Exception) -> str:
        return redact(getattr(error, "strerror", None) or str(error) or type(error).__name__, self._connection).rstrip(
            "."
        )


class _RequireFingerprint(paramiko.MissingHostKeyPolicy):
    """Decides on a host that known_hosts lacks. This comes before the login, so a stranger gets no password."""

    def __init__(self, fingerprints: str) -> None:
        self._fingerprints = [each.rstrip("=") for each in fingerprints.split()]

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if not self._fingerprints:
            raise Unavailable(
                f"the key of the host {hostname} is not known. Ask the server's owner whether its {key.get_name()} key "
                f'has this fingerprint. If so, add it to the connection\'s options: fingerprint = "{key.fingerprint}".'
            )
        if key.fingerprint not in self._fingerprints:
            raise Unavailable(_wrong_key_message(key, "the fingerprint in settings.toml", "put it there"))


def _wrong_key_message(key: paramiko.PKey, expected: str, remedy: str) -> str:
    return (
        f"the host's {key.get_name()} key is {key.fingerprint}, which is not {expected}. Another machine may be "
        f"answering in its place. If the server's owner confirms this key, {remedy}."
    )
