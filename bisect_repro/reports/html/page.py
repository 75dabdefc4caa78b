"""The report as one HTML file. It has no script and loads nothing."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from bisect_repro.reports import phrases
from bisect_repro.reports.html import charts
from bisect_repro.reports.phrases import Json

MAX_BYTES = 2_000_000
# The longest string and list that a page shows. Only a capture with enormous names needs more than the first.
_LIMITS = (1000, 60), (200, 20), (40, 10)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"phrases": phrases, "charts": charts}
    return templates


def render(report: Json) -> str:
    for longest, most in _LIMITS:
        shown = phrases.bounded(report, longest, most)
        page = _templates().get_template("report.html").render(report=shown, details=shown.get("details"))
        if len(page.encode()) < MAX_BYTES:
            break
    return page
