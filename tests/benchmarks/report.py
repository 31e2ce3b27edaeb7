"""The results as a table and a chart, for docs/performance.md."""

import math
from xml.sax.saxutils import escape

_LABELS, _PLOT, _LINE = 470, 360, 24
_DECADES = (-2, 2)


def table_line(row):
    verdict = "met" if row.ratio <= row.limit else "**missed**"
    ratio = f"{row.ratio:.3g}" + " at p99" * row.at_p99
    cells = (row.work, row.figure, row.baseline, row.baseline_figure, ratio, f"{row.limit:g}", verdict)
    return f"| {' | '.join(map(str, cells))} |"


TABLE_HEAD = "| Work | Measured | Baseline | Measured | Ratio | At most | |\n|---|---|---|---|---|---|---|"


def chart(rows):
    """A dot for each ratio and a tick for its target, on a logarithmic axis."""

    def x(ratio):
        low, high = _DECADES
        return round(_LABELS + _PLOT * (min(max(math.log10(ratio), low), high) - low) / (high - low))

    bottom = _LINE * (len(rows) + 2)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="{_LINE}" font-weight="bold">Cost as a multiple of the baseline. Left is better; '
        "the tick is the target, and red misses it.</text>",
    ]
    for ratio in (0.01, 0.1, 1, 10):
        parts.append(f'<path d="M{x(ratio)} {1.5 * _LINE}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(ratio)}" y="{bottom + 16}" text-anchor="middle">{ratio:g}</text>')
    for number, row in enumerate(rows):
        y, colour = _LINE * (number + 2.2), "#1f77b4" if row.ratio <= row.limit else "#d62728"
        label = escape(f"{row.work} / {row.baseline}".replace("`", ""))
        parts += [
            f'<text x="{_LABELS - 10}" y="{y + 4:g}" text-anchor="end">{label}</text>',
            f'<path d="M{_LABELS} {y:g}h{_PLOT}" stroke="#eee"/>',
            f'<path d="M{x(row.limit)} {y - 8:g}v16" stroke="black" stroke-width="2"/>',
            f'<circle cx="{x(row.ratio)}" cy="{y:g}" r="5" fill="{colour}"/>',
        ]
    size = f'width="{_LABELS + _PLOT + 20}" height="{bottom + _LINE + 4}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])
