"""A report as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from dacli.report.builder import Report
from dacli.report.tables import format_table

_MAX_ROWS = 1000
_TEMPLATE = Path(__file__).with_name("page.html")


def render_page(report: Report, images: Mapping[str, bytes], spec: str, summary: Mapping[str, Any]) -> str:
    """Return the page. `images` holds the PNG of each plot by name, and `spec` the config as YAML."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        report=report,
        tables=[format_table(table, _MAX_ROWS) for table in report.tables if len(table.rows)],
        images={name: b64encode(png).decode() for name, png in images.items()},
        spec=spec,
        summary=summary,
    )
