"""Data Factory's JSON paths beside the dotted names that nested fields have here."""

import re

_STEP = re.compile(r"""\['((?:\\.|[^'\\])*)'\]|\["((?:\\.|[^"\\])*)"\]|\.([^.\[\]*]+)""")


def to_path(name: str) -> str:
    steps = (re.sub(r"['\\]", r"\\\g<0>", step) for step in name.split("."))
    return "$" + "".join(f"['{step}']" for step in steps)


def to_name(path: str) -> str:
    """A path that does not lead from the root through objects alone is a ValueError."""
    steps = list(_STEP.finditer(path))
    if not steps or path != "$" + "".join(step[0] for step in steps):
        raise ValueError(f"the path {path} leads into an array, and arrays are not taken apart")
    return ".".join(step[3] or re.sub(r"\\(.)", r"\1", step[1] or step[2] or "") for step in steps)
