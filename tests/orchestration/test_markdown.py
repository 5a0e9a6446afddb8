"""Renders with a real CommonMark parser, the one that Rich brings."""

from html import unescape

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from metaflow_dagster.home import markdown
from metaflow_dagster.orchestration.names import identifier

_PIECES = ["|", "`", "``", "\\", "*a*", "[a](b)", "![a](b)", "<b>", "&amp;", "\n", " ", "x", "é", "#", "~~", "_", "1."]
texts = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)


def squeezed(text):
    return "".join(text.split())


@settings(derandomize=True, max_examples=500)
@given(texts)
def test_a_value_stays_text_in_its_own_cell(value):
    tokens = MarkdownIt().enable("table").parse(markdown.table(["a", "b"], [[markdown.cell(value), "end"]]))
    *_, cell, last = [token for token in tokens if token.type == "inline"]
    assert last.content == "end"
    assert {child.type for child in cell.children} <= {"text", "code_inline"}
    assert squeezed("".join(child.content for child in cell.children)) == squeezed(value)


@settings(derandomize=True)
@given(texts)
def test_escaped_text_has_no_markup(value):
    html = MarkdownIt().renderInline(markdown.text(value))
    assert "<" not in html
    assert squeezed(unescape(html)) == squeezed(value)


@settings(derandomize=True, max_examples=300)
@given(st.sets(st.text("a_.- é", min_size=1, max_size=4), min_size=2))
def test_different_names_give_different_identifiers(names):
    assert len({identifier(name) for name in names}) == len(names)
