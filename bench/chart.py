"""Draws a benchmark's results as an SVG bar chart."""

from html import escape

_COLOURS = {"PyTorch": "#d9683b", "torch.compile": "#e3b04b", "JAX": "#7a9e7e"}
_OURS, _OTHER = "#2a62b8", "#999999"
_GROUP, _TOP, _HEIGHT, _MARGIN = 96, 60, 170, 20


def draw(times: dict[str, dict[str, float]], peers: list[str], processor: str) -> str:
    """A group of bars per workload. A bar's height is its speed over the group's greatest."""
    colours = {"minitensor": _OURS, **{peer: _COLOURS.get(peer, _OTHER) for peer in peers}}
    width, floor = max(2 * _MARGIN + _GROUP * len(times), 640), _TOP + _HEIGHT
    bar = (_GROUP - 16) // len(colours)
    shapes = [f'<rect width="{width}" height="{floor + 30}" fill="white"/>']

    def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> None:
        shapes.append(
            f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">'
            f"{escape(words)}</text>"
        )

    def box(x: float, y: float, wide: float, high: float, colour: str) -> None:
        shapes.append(
            f'<rect x="{x}" y="{y:.1f}" width="{wide}" height="{high:.1f}" fill="{colour}"/>'
        )

    text(_MARGIN, 20, f"Speed relative to minitensor; higher is faster. {processor}")
    for number, (contender, colour) in enumerate(colours.items()):
        box(_MARGIN + 125 * number, 29, 12, 12, colour)
        text(_MARGIN + 125 * number + 17, 40, contender)
    for group, (name, seconds) in enumerate(times.items()):
        left = _MARGIN + group * _GROUP
        best = min(seconds[contender] for contender in colours if contender in seconds)
        for number, (contender, colour) in enumerate(colours.items()):
            if contender in seconds:
                x, high = left + number * bar, _HEIGHT * best / seconds[contender]
                box(x, floor - high, bar - 2, high, colour)
                speed = seconds["minitensor"] / seconds[contender]
                text(x + bar / 2 - 1, floor - high - 3, f"{speed:.2f}", "middle", 8)
        text(left + bar * len(colours) / 2, floor + 18, name, "middle")
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {floor + 30}"'
    return "\n".join([f'{opening} font-family="sans-serif">', *shapes, "</svg>\n"])
