"""The ratios that have a goal, as a bar chart.

An image cannot know the page behind it, so every colour is a mid-tone that shows on white and on
black alike.
"""

import math
from html import escape

from .rows import Result

_INK, _BAR = "#767d86", "#2f9e73"
_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 800, 400, 740, 36, 24
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_TITLE = "Times as fast as the peer at its best (log scale)"


def draw(results: list[Result]) -> str:
    bars = [
        (f"{result.row.title} / {result.row.peer}", score)
        for result in results
        if (score := result.score) and result.row.goal.bound
    ]
    scores = [1, 2, *(score for _, score in bars)]
    low, high = min(scores), max(scores)
    bottom = _TOP + _LINE * len(bars)

    def x(ratio: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(ratio / low) / math.log(high / low))

    shapes = [_text(_LEFT, 20, _TITLE, 'font-weight="600"')]
    for tick in _TICKS:
        if low <= tick <= high:
            shapes += [
                f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{_INK}" '
                f'opacity="{1 if tick == 1 else 0.25}"/>',
                _text(x(tick), bottom + 18, f"{tick:g}x", 'text-anchor="middle"'),
            ]
    for index, (title, score) in enumerate(bars):
        y = _TOP + _LINE * index
        start, end = sorted((x(1), x(score)))
        shapes += [
            _text(_LEFT - 10, y + 16, title.replace("`", ""), 'text-anchor="end"'),
            f'<rect x="{start}" y="{y + 4}" width="{end - start}" height="16" fill="{_BAR}"/>',
            _text(end + 6, y + 16, f"{score:.1f}x", 'font-weight="600"'),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" role="img" '
            f'viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="system-ui, sans-serif" '
            f'font-size="13" fill="{_INK}">',
            f"<title>{_TITLE}</title>",
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
