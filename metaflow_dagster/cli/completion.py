"""Sets up the shell to complete commands, options and table names."""

import subprocess
from pathlib import Path

import click

from metaflow_dagster.cli import terminal
from metaflow_dagster.errors import UsageError

# By shell, the file that it runs when it starts. PowerShell has to be asked.
_PROFILES = {"bash": "~/.bashrc", "zsh": "~/.zshrc", "fish": "~/.config/fish/config.fish", "powershell": "", "pwsh": ""}


def show() -> None:
    terminal.write(_script(_shell()))


def install() -> None:
    """Adds the script to the end of the shell's profile, unless it is there."""
    shell = _shell()
    profile, script = _profile(shell), f"\n{_script(shell)}".encode()
    present = profile.read_bytes() if profile.exists() else b""
    if b"\0" in present:
        raise UsageError(f"{profile} is not UTF-8. Paste into it what `mfd --show-completion` prints.")
    if script not in present:
        profile.parent.mkdir(parents=True, exist_ok=True)
        with profile.open("ab") as file:
            file.write(script)
    terminal.say(f"Completion is installed in {profile}. It works in the next shell that you open.")


def _shell() -> str:
    import shellingham  # type: ignore[import-untyped]

    try:
        shell: str = shellingham.detect_shell()[0]
    except shellingham.ShellDetectionFailure:
        shell = "an unknown shell"
    if shell not in _PROFILES:
        raise UsageError(f"There is no completion for {shell}. Run this in bash, zsh, fish or PowerShell.")
    return shell


def _script(shell: str) -> str:
    from click.shell_completion import get_completion_class

    completer = get_completion_class("powershell" if shell == "pwsh" else shell)
    assert completer
    return completer(click.get_current_context().command, {}, "mfd", "_MFD_COMPLETE").source()


def _profile(shell: str) -> Path:
    """Returns the path of the shell's start-up file."""
    named = _PROFILES[shell] or subprocess.check_output([shell, "-NoProfile", "-Command", "$PROFILE"], text=True)
    return Path(named.strip()).expanduser()
