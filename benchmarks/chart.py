"""Draws the workloads that have peers as SVG bars. Each workload has a scale of its own."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from benchmarks.results import Results
from benchmarks.specs import Workload
from benchmarks.tables import LABELS, seconds
from benchmarks.tools import PEERS

_COLOURS = {"mfd": "#1f6feb", "sql": "#d0d7de"}
_PANEL_WIDTH, _PANEL_HEIGHT, _BAR_WIDTH, _LINE = 450, 128, 290, 18


def render_chart(workloads: Sequence[Workload], results: Results, machine: str) -> str:
    panels = [(each.title, times) for each in workloads if set(times := _times(each, results)) & set(PEERS)]
    width, height = 2 * _PANEL_WIDTH, 64 + (len(panels) + 1) // 2 * _PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="26" font-size="15" font-weight="bold">Seconds, whole process. Shorter is faster.</text>',
        f'<text x="16" y="44">Each workload has its own scale. {escape(machine)}</text>',
        *(part for number, panel in enumerate(panels) for part in _panel(number, *panel)),
    ]
    return "\n".join([*parts, "</svg>\n"])


def _times(workload: Workload, results: Results) -> dict[str, float]:
    return {tool: time for tool in LABELS if (time := seconds(results.get(workload.name, {}).get(tool)))}


def _panel(number: int, title: str, times: Mapping[str, float]) -> Iterator[str]:
    yield f'<g transform="translate({16 + number % 2 * _PANEL_WIDTH} {76 + number // 2 * _PANEL_HEIGHT})">'
    yield f'<text font-weight="bold">{escape(title)}</text>'
    for line, (tool, time) in enumerate(times.items(), 1):
        y, length = line * _LINE + 2, _BAR_WIDTH * time / max(times.values())
        yield f'<text x="62" y="{y}" text-anchor="end">{LABELS[tool]}</text>'
        yield f'<rect x="68" y="{y - 11}" width="{length:.1f}" height="14" fill="{_COLOURS.get(tool, "#8c959f")}"/>'
        yield f'<text x="{73 + length:.1f}" y="{y}">{time:.1f}</text>'
    yield "</g>"
