"""Line charts and histograms as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

# Okabe and Ito's, which people with any colour vision tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a", "#b3a700")
WIDTH, HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, WIDTH - 16, 12, HEIGHT - 36
_FEW_POINTS = 40
_LOOK = 'role="img" font-size="11" fill="#777"'


@dataclass(frozen=True)
class Curve:
    label: str
    number: int
    """Of its run, for the colour."""
    x: Values
    y: Values
    low: Values
    high: Values
    """The range of the values that each point stands for."""


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def short(value: float) -> str:
    for size, sign in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / (1e3 if sign == 'k' else size):.5g}{sign}"
    return f"{value:.5g}"


class _Axis:
    def __init__(self, values: Values, start: float, end: float, is_log: bool, is_whole: bool = False) -> None:
        self.is_log, self._is_whole, self._start, self._end = is_log, is_whole, start, end
        self.low, self.high = (float(self._level(extreme)) for extreme in (values.min(), values.max()))
        if self.high - self.low <= 1e-9 * abs(self.high) or self.high == self.low:
            margin = abs(self.high) / 10 or 1.0
            self.low, self.high = self.low - margin, self.high + margin

    def _level(self, values: Values) -> Values:
        return np.log10(values) if self.is_log else values

    def place(self, values: Values) -> Values:
        return self._start + (self._level(values) - self.low) / (self.high - self.low) * (self._end - self._start)

    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = (
            math.ceil(rough) if self.is_log else next(unit * n for n in (1, 2, 2.5, 5, 10) if unit * n >= rough * 0.8)
        )
        step = max(int(step), 1) if self._is_whole else step
        levels = np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1) * float(step)
        values = np.asarray(10.0**levels if self.is_log else levels, dtype=np.float64)
        labels = [f"{value:,.0f}" if self._is_whole and value % 1000 else short(value) for value in values + 0.0]
        return list(zip(self.place(values).tolist(), labels, strict=True))


def _points(x: Values, y: Values) -> str:
    return " ".join(f"{a:.1f},{b:.2f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def _frame(x: _Axis, y: _Axis, x_label: str) -> list[str]:
    parts = [f'<path d="M{_LEFT} {at:.1f}H{_RIGHT}" stroke="#8884"/>' for at, _ in y.ticks()]
    parts += [f'<text x="{_LEFT - 6}" y="{at + 4:.1f}" text-anchor="end">{text}</text>' for at, text in y.ticks()]
    parts += [f'<text x="{at:.1f}" y="{_BOTTOM + 16}" text-anchor="middle">{text}</text>' for at, text in x.ticks()]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>')
    return parts


def line_chart(
    curves: Sequence[Curve],
    x_label: str,
    *,
    log_x: bool = False,
    whole_x: bool = False,
    marks: Sequence[tuple[float, str]] = (),
) -> str:
    """Values that are all positive and mostly far below their peak get a logarithmic axis."""
    spread = np.concatenate([values for curve in curves for values in (curve.low, curve.high)])
    x = _Axis(np.concatenate([curve.x for curve in curves]), _LEFT, _RIGHT, log_x, whole_x)
    y = _Axis(
        spread,
        _BOTTOM,
        _TOP,
        bool(spread.min() > 0 and spread.max() > 100 * spread.min() and spread.max() > 10 * np.median(spread)),
    )
    parts = _frame(x, y, x_label)
    for number, (value, text) in enumerate(mark for mark in marks if _LEFT <= x.place(np.array(mark[0])) <= _RIGHT):
        at = float(x.place(np.array(value)))
        parts.append(f'<path d="M{at:.1f} {_TOP}V{_BOTTOM}" stroke="#888" stroke-dasharray="3 3"/>')
        parts += [
            f'<text x="{at - 4:.1f}" y="{_TOP + 10 + 14 * number}" text-anchor="end">{escape(text)}</text>'
        ] * bool(text)
    parts += [_drawn(curve, x, y) for curve in curves]
    return f'<svg class="lines" viewBox="0 0 {WIDTH} {HEIGHT}" {_LOOK}>{"".join(parts)}</svg>'


def _drawn(curve: Curve, x: _Axis, y: _Axis) -> str:
    across, down, paint = x.place(curve.x), y.place(curve.y), colour(curve.number)
    band = _points(np.r_[across, across[::-1]], y.place(np.r_[curve.low, curve.high[::-1]]))
    parts = [f'<polygon points="{band}" fill="{paint}" opacity=".18"/>'] if (curve.low != curve.high).any() else []
    parts.append(f'<polyline points="{_points(across, down)}" fill="none" stroke="{paint}" stroke-width="1.6"/>')
    if len(across) <= _FEW_POINTS:
        parts += [
            f'<circle cx="{a:.1f}" cy="{b:.1f}" r="2.4" fill="{paint}"/>' for a, b in zip(across, down, strict=True)
        ]
    readings = " ".join(f"{a:.10g},{b:.5g}" for a, b in zip(curve.x.tolist(), curve.y.tolist(), strict=True))
    data = f'data-run="{curve.number}" data-label="{escape(curve.label)}" data-readings="{readings}"'
    return f"<g {data}>{''.join(parts)}</g>"


def scatter(truth: Values, predicted: Values, number: int) -> str:
    """A right answer lies on the dashed line."""
    truth, predicted = truth[np.isfinite(predicted)], predicted[np.isfinite(predicted)]
    both = np.concatenate([truth, predicted, [] if len(truth) else [0.0]])
    x, y = _Axis(both, _LEFT, _RIGHT, False), _Axis(both, _BOTTOM, _TOP, False)
    parts = _frame(x, y, "truth; the prediction is upward")
    parts.append(f'<path d="M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}" stroke="#888" stroke-dasharray="3 3"/>')
    dots = "".join(f"M{a:.1f} {b:.1f}h0" for a, b in zip(x.place(truth), y.place(predicted), strict=True))
    parts.append(f'<path d="{dots}" stroke="{colour(number)}" stroke-width="4" stroke-linecap="round" opacity=".6"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" {_LOOK}>{"".join(parts)}</svg>'


def histogram(edges: Sequence[float], counts: Sequence[int], number: int) -> str:
    width, tallest = (WIDTH - 20) / len(counts), max(*counts, 1)
    heights = [100 * count / tallest for count in counts]
    bars = "".join(f"M{10 + n * width:.1f} 104v{-h:.1f}h{width * 0.9:.1f}v{h:.1f}z" for n, h in enumerate(heights))
    ends = f'<text x="10" y="120">{short(edges[0])}</text>'
    ends += f'<text x="{WIDTH - 10}" y="120" text-anchor="end">{short(edges[-1])}</text>'
    return f'<svg viewBox="0 0 {WIDTH} 126" {_LOOK}><path d="{bars}" fill="{colour(number)}"/>{ends}</svg>'


def as_file(chart: str, title: str) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 -24 {WIDTH} {HEIGHT + 30}" font-family="sans-serif">'
    paper = (
        f'<rect y="-24" width="{WIDTH}" height="{HEIGHT + 30}" fill="#fff"/><text x="{_LEFT}" y="-6" font-size="13">'
    )
    sized = chart.replace("<svg ", f'<svg height="{HEIGHT}" ', 1)
    return f"{head}{paper}{escape(title)}</text>{sized}</svg>\n"
