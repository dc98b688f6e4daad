"""Panels of horizontal bars, two abreast, as SVG. Each scale is linear and starts at zero."""

from html import escape

Bar = tuple[str, float, str, bool]  # name, value, its label, whether it is ours
Panel = tuple[str, list[Bar]]

_WIDTH, _NAMES, _LONGEST, _ROW, _MARGIN = 460, 175, 205, 22, 16


def draw(panels: list[Panel]) -> str:
    shapes = []
    top = _MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            shapes += _panel(panel, _MARGIN + column * _WIDTH, top)
        top += (max(len(bars) for _, bars in pair) + 2) * _ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH + _MARGIN} {top}" '
            'font-family="sans-serif" font-size="12" fill="#1f2328" role="img">',
            "<title>sandbox beside its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(panel: Panel, left: int, top: int) -> list[str]:
    title, bars = panel
    shapes = [f'<text x="{left}" y="{top + 12}" font-weight="bold">{escape(title)}</text>']
    largest = max((value for _, value, _, _ in bars), default=0) or 1
    for row, (name, value, label, ours) in enumerate(bars, 1):
        x, y, length = left + _NAMES, top + row * _ROW, max(1, round(_LONGEST * value / largest))
        colour = "#0969da" if ours else "#afb8c1"
        shapes += [
            f'<text x="{x - 6}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{x}" y="{y}" width="{length}" height="16" fill="{colour}"/>',
            f'<text x="{x + length + 6}" y="{y + 12}">{escape(label)}</text>',
        ]
    return shapes
