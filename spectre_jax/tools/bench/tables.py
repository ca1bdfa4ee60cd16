"""A report's figures, as rows of text."""

from spectre_jax.tools.bench.results import Figure, Report, Run

_COLUMNS = {
    "tokens/s": ("throughput",),
    "per device": ("throughput_per_device",),
    "speed-up": ("speed_up",),
    "accepted length": ("accept_length",),
    "first token, ms (p50 / p90 / p99)": ("ttft_p50", "ttft_p90", "ttft_p99"),
    "per token, ms (p50 / p90 / p99)": ("tpot_p50", "tpot_p90", "tpot_p99"),
    "drafter's users, ms per token": ("background_tpot_p50",),
    "their requests unfinished": ("background_unfinished",),
    "KV pool, tokens": ("kv_tokens",),
    "preemptions": ("preemptions",),
    "drafter busy": ("drafter_busy",),
    "speed against measured": ("against_measured",),
}


def table(report: Report) -> list[list[str]]:
    """Returns a heading, and a row for each run. A figure is the mean of its repeats ± their standard deviation."""
    runs = [run for run in report.runs if run.figures]
    columns = {title: names for title, names in _COLUMNS.items() if any(names[0] in run.figures for run in runs)}
    rows = [[str(run.batch), run.mode, *(_cell(run, names) for names in columns.values())] for run in runs]
    return [["batch", "mode", *columns], *rows]


def as_text(report: Report) -> str:
    rows = table(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    about = [f"{name}: {value}" for name, value in report.about.items()]
    return "\n".join([*about, "", *lines, "", footnote(report), *warnings(report)])


def warnings(report: Report) -> list[str]:
    return [f"WARNING: {run.mode}, batch {run.batch}: {each}" for run in report.runs for each in run.warnings]


def footnote(report: Report) -> str:
    if report.kind == "simulated":
        return "All of these figures are SIMULATED. No model ran."
    fewest = min(len(run.figures["throughput"].repeats) if run.figures else 0 for run in report.runs)
    if fewest < report.method.repeats:
        return f"Measured, but CUT SHORT: some rows are missing, or have fewer than {report.method.repeats} repeats."
    return f"Measured: the mean ± the standard deviation of {fewest} repeat(s)."


def _cell(run: Run, names: tuple[str, ...]) -> str:
    return " / ".join(_figure(run.figures[name]) for name in names) if names[0] in run.figures else "-"


def _figure(figure: Figure) -> str:
    digits = 2 if figure.mean < 10 else 1 if figure.mean < 100 else 0
    return f"{figure.mean:.{digits}f}" + (f"±{figure.stdev:.{digits}f}" if figure.stdev else "")
