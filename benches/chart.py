"""Draws the ratios of kernels.py as bars."""

from collections.abc import Iterator

WIDTH, LEFT, TOP, ROW, LONGEST = 760, 170, 56, 22, 440


def lines(bars: list[tuple[float, str, str]]) -> Iterator[str]:
    """The lines of an SVG file. A bar is a ratio, its row and the fastest peer."""
    unit, bottom = LONGEST / max(bars)[0], TOP + ROW * len(bars)
    size = f'width="{WIDTH}" height="{bottom + 30}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    yield f'<rect {size} fill="white"/>'
    yield '<text x="16" y="30" font-size="16">Speed of the lowered graph over that of the fastest peer</text>'
    for position, (ratio, row, peer) in enumerate(sorted(bars, reverse=True)):
        y, length = TOP + ROW * position, ratio * unit
        color = "#d9822b" if row.endswith("grad") else "#3572b0"
        yield f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{row}</text>'
        yield f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="16" fill="{color}"/>'
        yield f'<text x="{LEFT + length + 6:.1f}" y="{y + 12}">{ratio:.1f}× {peer}</text>'
    yield f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{bottom + 4}" stroke="#222" stroke-dasharray="3 3"/>'
    yield f'<text x="{LEFT + unit:.1f}" y="{bottom + 20}" text-anchor="middle">level</text>'
    yield "</svg>"
