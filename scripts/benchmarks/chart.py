"""Draws the headline ratios of one run as bars."""

from collections.abc import Mapping
from html import escape

LABELS, BARS, ROW = 400, 340, 30


def draw(ratios: Mapping[str, float]) -> str:
    unit, height = BARS / max(1, *ratios.values()), ROW * len(ratios) + 50
    parts = ['<rect width="100%" height="100%" rx="6" fill="#fff"/>']
    for row, (title, value) in enumerate(ratios.items()):
        top, colour = 14 + ROW * row, "#2f6fde" if value >= 1 else "#9aa5b8"
        parts.append(f'<text x="{LABELS - 10}" y="{top + 15}" text-anchor="end">{escape(title)}</text>')
        parts.append(f'<rect x="{LABELS}" y="{top}" width="{value * unit:.0f}" height="20" fill="{colour}"/>')
        parts.append(f'<text x="{LABELS + max(value, 1) * unit + 8:.0f}" y="{top + 15}">{value:.2f}×</text>')
    even = LABELS + unit
    parts.append(f'<path d="M{even:.0f} 8V{height - 34}" stroke="#111" stroke-dasharray="3 3"/>')
    parts.append(
        f'<text x="{even:.0f}" y="{height - 16}" text-anchor="middle">the peer; longer is better</text>'
    )
    size = f'width="{LABELS + BARS + 60}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            *parts,
            "</svg>\n",
        ]
    )
