"""Draws a benchmark's results as an SVG bar chart."""

import math
from html import escape

_AHEAD, _BEHIND = "#2a62b8", "#d9683b"
_ROW, _TOP, _COLUMN, _NAME, _OCTAVE = 17, 50, 430, 150, 75  # pixels; the last for a factor of 2


def draw(ratios: dict[str, dict[str, float]], processor: str) -> str:
    """A bar for each workload, from 1 to the fastest peer's time over ours, in two columns."""
    rows = math.ceil(len(ratios) / 2)
    width, height = 2 * _COLUMN, _TOP + rows * _ROW + 10
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x: float, y: float, words: str, size: int = 12) -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" font-size="{size}">{escape(words)}</text>')

    text(10, 20, "The fastest peer's time over minitensor's. Above 1, minitensor is faster.", 14)
    text(10, 37, processor)
    for number, (name, peers) in enumerate(ratios.items()):
        left, top = 10 + number // rows * _COLUMN, _TOP + number % rows * _ROW
        peer, one = min(peers, key=peers.__getitem__), left + _NAME + _OCTAVE / 2
        length = _OCTAVE * min(max(math.log2(peers[peer]), -0.8), 1.6)
        shapes.append(
            f'<rect x="{one + min(length, 0):.1f}" y="{top}" width="{max(abs(length), 1):.1f}" '
            f'height="{_ROW - 4}" fill="{_AHEAD if length >= 0 else _BEHIND}"/>'
        )
        text(left, top + 11, name)
        text(one + max(length, 0) + 5, top + 11, f"{peers[peer]:.2f} {peer}")
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
    return "\n".join([f'{opening} font-family="sans-serif">', *shapes, "</svg>\n"])
