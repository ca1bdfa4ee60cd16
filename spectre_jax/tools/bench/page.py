"""A report as one HTML page, which loads nothing and runs no script."""

from pathlib import Path

import jinja2

from spectre_jax.tools.bench.comparison import Comparison
from spectre_jax.tools.bench.plots import plots
from spectre_jax.tools.bench.results import Report
from spectre_jax.tools.bench.tables import footnote, table, warnings


def render(report: Report | Comparison) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    if isinstance(report, Comparison):
        return page.render(title="Comparison with the reference", comparison=report)
    title = "Simulated prediction" if report.kind == "simulated" else "Measured benchmark"
    parts = {"rows": table(report), "note": footnote(report), "warnings": warnings(report), "plots": plots(report)}
    return page.render(title=title, report=report, **parts)
