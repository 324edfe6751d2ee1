"""A bar chart of ours beside the baseline, as SVG."""

import math
from collections.abc import Iterator

from measure import Figures

from trt_graphs.cli._display import bytes_text

_LABELS, _PANEL, _ROW, _TOP = 215, 235, 38, 58
_OURS, _BASELINE = "#2b7a3d", "#9aa0a6"


def draw(title: str, rows: list[tuple[str, Figures, Figures | None]]) -> str:
    width, height = _LABELS + 3 * _PANEL, _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="18">{title}: <tspan fill="{_OURS}" font-weight="bold">ours</tspan>, and below it '
        "upstream's formulation</text>",
        *(f'<text x="8" y="{_TOP + i * _ROW + 17}">{row[0]}</text>' for i, row in enumerate(rows)),
    ]
    panels = {"kernels": "Kernels", "activations": "Activations (log scale)", "floor": "Floor (log scale)"}
    for i, (field, heading) in enumerate(panels.items()):
        left = _LABELS + i * _PANEL
        parts += [f'<text x="{left}" y="{_TOP - 12}" font-weight="bold">{heading}</text>', *_bars(rows, field, left)]
    return "\n".join([*parts, "</svg>\n"])


def _bars(rows: list[tuple[str, Figures, Figures | None]], field: str, left: int) -> Iterator[str]:
    def length(value: int) -> float:
        return value if field == "kernels" else math.log10(value / 1000)

    longest = max(length(getattr(side, field)) for _, *sides in rows for side in sides if side is not None)
    for i, (_, *sides) in enumerate(rows):
        for j, (side, colour) in enumerate(zip(sides, (_OURS, _BASELINE), strict=True)):
            top, bar, text = _TOP + i * _ROW + j * 14, 0.0, "does not build"
            if side is not None:
                value = getattr(side, field)
                bar, text = 160 * length(value) / longest, str(value) if field == "kernels" else bytes_text(value)
            yield f'<rect x="{left}" y="{top}" width="{bar:.0f}" height="12" fill="{colour}"/>'
            yield f'<text x="{left + bar + 4:.0f}" y="{top + 10}" font-size="11">{text}</text>'
