"""A report as one self-contained HTML page. Everything that goes into the page is escaped."""

from functools import cache
from typing import TYPE_CHECKING

from calib.report.report import Report

if TYPE_CHECKING:
    import jinja2


def render_page(report: Report) -> str:
    return _environment().get_template("page.html").render(report=report)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calib.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
