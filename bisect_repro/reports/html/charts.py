"""Turns the report's numbers into positions and shades. The templates draw them."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from bisect_repro.reports import phrases
from bisect_repro.reports.phrases import Json

WIDTH, HEIGHT = 440, 200
LEFT, RIGHT, TOP, BOTTOM = 52, 428, 16, 164
SHADES = 8  # one for each power of ten, from 1e-7 and less up to 1 and more
_MAX_TICKS = 6
_MAX_MARKERS = 40
_LARGEST = 1e300  # so that the range of an axis cannot overflow

Point = tuple[int, float | None]  # a step, and its value if that is finite


class Line(NamedTuple):
    name: str
    path: str
    markers: list[tuple[float, float, str]]
    not_finite: list[float]


class Chart(NamedTuple):
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    divergence: float | None
    along: str  # what the horizontal axis counts


def exponent(error: float) -> int:
    """The power of ten that `f"{error:.1e}"` shows."""
    return int(f"{error:.1e}".partition("e")[2]) if error else -99


def shade(cell: Json) -> str:
    """A cell's class in the style sheet."""
    if cell["state"] != "measured":
        return str(cell["state"]).replace(" ", "-")
    return f"s{min(max(exponent(cell['error'] or 0) + SHADES - 1, 0), SHADES - 1)}"


def mark(cell: Json) -> str:
    """What a cell says, so that the map can be read without its colours."""
    if cell["state"] != "measured":
        return {"equal": "=", "unmeasured": "≠", "not finite": "✕"}[cell["state"]]
    return str(exponent(cell["error"])) if cell["error"] else "≠"


def grouped(rows: list[Json]) -> list[tuple[str, list[Json]]]:
    return [(group, list(members)) for group, members in groupby(rows, key=lambda row: row["group"])]


def error_chart(errors: Json, divergence: int | None) -> Chart | None:
    """The largest error of each step, on a scale of powers of ten with zero below them. None if there is no curve."""
    return _log_chart(_largest_errors(errors), divergence, "step")


def token_chart(tokens: list[Json], field: str) -> Chart | None:
    """The largest gap or error at each position, over all sequences."""
    largest: dict[int, float] = {}
    for token in (each for each in tokens if each[field] is not None):
        largest[token["position"]] = max(largest.get(token["position"], 0.0), abs(token[field]))
    return _log_chart(sorted(largest.items()), None, "position")


def _log_chart(points: Sequence[Point], divergence: int | None, along: str) -> Chart | None:
    powers = [math.log10(error) for _, error in points if error]
    if not powers or len(points) < 2:
        return None
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    stride = math.ceil((high - low) / (_MAX_TICKS - 2))
    ticks = range(low, high + stride, stride)
    place_of_zero = low - stride
    y = _scale(place_of_zero, ticks[-1], BOTTOM, TOP)

    def height_of(error: float) -> float:
        return y(math.log10(error) if error else place_of_zero)

    labels = [(y(place_of_zero), "0")]
    labels += [(y(power), f"1e{power}" if power else "1") for power in ticks]
    return _chart({"error": list(points)}, height_of, labels, divergence, along)


def _largest_errors(errors: Json) -> list[Point]:
    """For each step whose worst cell was measured. None stands for NaN or infinity."""
    points: list[Point] = []
    for column, step in enumerate(errors["steps"]):
        cells = [row["cells"][column] for row in errors["rows"]]
        worst = max(filter(None, cells), key=phrases.severity)
        if worst["state"] == "not finite":
            points.append((step, None))
        elif worst["state"] != "unmeasured":
            points.append((step, worst["error"] or 0.0))
    return points


def has_difference(errors: Json) -> bool:
    """Whether any cell of the error map differs."""
    cells = chain.from_iterable(row["cells"] for row in errors["rows"])
    return any(cell["state"] != "equal" for cell in filter(None, cells))


def loss_chart(losses: Json, divergence: int | None) -> Chart | None:
    values = [_clamped(value) for side in "ab" for _, value in losses[side] if value is not None]
    if not values:
        return None
    low, high = min(values), max(values)
    if low > 0 and high > 1000 * low:  # a loss that explodes would flatten everything before it
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        log_y = _scale(first, last, BOTTOM, TOP)
        powers = range(first, last + 1, math.ceil((last - first) / (_MAX_TICKS - 1)))
        labels = [(log_y(power), f"1e{power}") for power in powers]
        return _chart(losses, lambda loss: log_y(math.log10(_clamped(loss))), labels, divergence)
    unit = _round_unit(max(high - low, abs(high) * 1e-3, 1e-30))
    numbers = range(math.floor(low / unit), math.floor(high / unit) + 2)
    y = _scale(numbers[0] * unit, numbers[-1] * unit, BOTTOM, TOP)
    labels = [(y(number * unit), f"{number * unit:.5g}") for number in numbers]
    return _chart(losses, lambda loss: y(_clamped(loss)), labels, divergence)


def _clamped(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)


def _round_unit(extent: float) -> float:
    rough = extent / (_MAX_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(rough))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1)


def _chart(
    series: dict[str, list[Point]],
    y: Callable[[float], float],
    y_ticks: list[tuple[float, str]],
    divergence: int | None,
    along: str = "step",
) -> Chart:
    steps = [step for points in series.values() for step, _ in points]
    first, last = min(steps), max(steps)
    x = _scale(first, last, LEFT + 10, RIGHT - 10)
    unit = max(round(_round_unit(last - first or 1)), 1)
    x_ticks = [(x(step), f"{step:,}") for step in range(math.ceil(first / unit) * unit, last + 1, unit)]
    lines = [_line(name, points, x, y, along) for name, points in series.items()]
    return Chart(
        lines,
        x_ticks,
        y_ticks,
        x(divergence) if divergence is not None and first <= divergence <= last else None,
        along,
    )


def _line(
    name: str, points: Sequence[Point], x: Callable[[float], float], y: Callable[[float], float], along: str
) -> Line:
    path, drawing = [], False
    for step, value in points:
        if value is not None:
            path.append(f"{'L' if drawing else 'M'}{x(step)} {y(value)}")
        drawing = value is not None
    markers = [(x(step), y(value), f"{along} {step}: {value:.6g}") for step, value in points if value is not None]
    not_finite = [x(step) for step, value in points if value is None]
    return Line(name, "".join(path), markers if len(markers) <= _MAX_MARKERS else [], not_finite)


def block_paths(shares: list[list[int]]) -> dict[int, str]:
    """An outline of the blocks in each quarter of the range: up to 25% of the values differ, up to 50%, and so on."""
    paths: dict[int, str] = {}
    for row, percentages in enumerate(shares):
        for column, percentage in enumerate(percentages):
            quarter = math.ceil(percentage / 25)
            paths[quarter] = paths.get(quarter, "") + f"M{column} {row}h1v1h-1z"
    return paths
