"""The manual's seeds for Debezium, on files that its example does not show."""

import json
import re

import pytest

from tests.docs.test_examples import BLOCK, ROOT

FILES = {name: text for _, name, text in BLOCK.findall((ROOT / "docs/debezium.md").read_text(encoding="utf-8")) if name}
EVENTS = [json.loads(line) for name, text in FILES.items() if name.endswith(".json") for line in text.splitlines()]
HISTORY = [(1, "Bath", 3, None), (1, "Hull", 2, 3), (1, "Leeds", 1, 2), (2, "York", 1, 4)]


def with_seeds(home, edit=str):
    for name in (name for name in FILES if name.endswith(".csv")):
        home.put(name, edit(FILES[name]))


def under_payload(seed):
    seed = re.sub(r"\b(after|before|source)\.", r"payload.\1.", seed)
    return re.sub(r"op (= 'd'|is not null)", r'"""payload.op"" \1"', seed)


@pytest.mark.parametrize("has_schemas", [False, True])
def test_each_event_in_a_file_of_its_own_and_in_reverse(home, has_schemas):
    with_seeds(home, under_payload if has_schemas else str)
    for number, event in enumerate(reversed(EVENTS)):
        wrapped = {"schema": event and {"type": "struct", "fields": []}, "payload": event}
        home.put(f"cdc/customer+0+{number}.json", json.dumps(wrapped if has_schemas else event) + "\n")
    home.load()
    assert home.versions("id, town", "dw.customer") == HISTORY


@pytest.mark.parametrize(
    ("event", "named"),
    [
        ({"after": {"id": 1, "town": "__debezium_unavailable_value", "joined": 1}}, "town"),
        ({"after": None, "op": "t"}, "'id'"),
        ({"after": {"id": 1, "city": "Hull", "joined": 1}}, "there is no column 'after.town'"),
    ],
    ids=["placeholder", "truncate", "renamed"],
)
def test_what_cannot_be_loaded_right_is_held(home, event, named):
    with_seeds(home)
    assert named in home.held("cdc/customer+0+0.json", json.dumps(EVENTS[2] | event, separators=(",", ":")))
