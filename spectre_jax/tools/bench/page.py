"""Renders a report as one HTML page with SVG plots. The page loads nothing and runs no script."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spectre_jax.core.batch import Source
from spectre_jax.tools.bench.comparison import Comparison
from spectre_jax.tools.bench.results import Report, Run, footnote, table, warnings

_COLOURS = {
    "plain": "#999999",
    "ordinary": "#E69F00",
    "parallel": "#56B4E9",
    "paper": "#009E73",
    "default": "#D55E00",
    "prefill": "#333333",
    "drafting": "#0072B2",
    "local": "#CC79A7",
    "remote": "#0072B2",
    "lookup": "#E69F00",
}
_TIMELINE_PASSES = 14


def render(report: Report | Comparison) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    if isinstance(report, Comparison):
        return page.render(title="Comparison with the reference", comparison=report)
    title = "Simulated prediction" if report.kind == "simulated" else "Measured benchmark"
    parts = {"rows": table(report), "note": footnote(report), "warnings": warnings(report), "plots": plots(report)}
    return page.render(title=title, report=report, **parts)


def plots(report: Report) -> Iterator[tuple[str, str]]:
    """Yields captions and SVG. Each plot appears only if the report has the figures for it."""
    if len({run.batch for run in report.runs if run.figures}) > 1:
        yield "Speed against batch size", _speed_up(report)
    if len(timed := [run for run in report.runs if "tpot_p50" in run.figures]) > 1:
        yield f"Latency against throughput, with each point's batch size ({report.kind})", _latency(timed)
    if drafted := [run for run in report.runs if any(_accepted(run, source) for source in Source)]:
        yield f"Accepted draft tokens, by source ({report.kind})", _sources(drafted)
    speculating = [run for run in report.runs if run.history and run.history["errands"]]
    shown = [run for run in speculating if run.mode in ("paper", "default")] or speculating[:1]
    for run in shown:
        if run.history and run.batch in (shown[0].batch, shown[-1].batch):
            name = f"{run.mode}, batch {run.batch}, {report.kind}"
            yield f"The rollback ratio r against r*: {name}", _threshold(run.history)
            yield f"The target and its drafter: {name}", _timeline(run.history)


def _speed_up(report: Report) -> str:
    name = "speed_up" if any("speed_up" in run.figures for run in report.runs) else "throughput"
    axes, runs = _axes(3.4), [run for run in report.runs if name in run.figures]
    for own in _by_mode(runs):
        _line(axes, own, name)
    batches = sorted({run.batch for run in runs})
    axes.set_xscale("log", base=2)
    axes.set_xticks(batches, list(map(str, batches)))
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    unit = "speed-up over plain decoding" if name == "speed_up" else "tokens/s"
    axes.set(xlabel="batch size", ylabel=f"{unit} ({report.kind})")
    return _svg(axes)


def _by_mode(runs: Sequence[Run]) -> Iterator[list[Run]]:
    for mode in dict.fromkeys(run.mode for run in runs):
        yield sorted((run for run in runs if run.mode == mode), key=lambda run: run.batch)


def _latency(runs: Sequence[Run]) -> str:
    axes = _axes(3.8)
    for own in _by_mode(runs):
        points = [(run.figures["throughput"].mean, run.figures["tpot_p50"].mean) for run in own]
        (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=own[0].mode, c=_COLOURS.get(own[0].mode))
        for run, point in zip(own, points, strict=True):
            axes.annotate(str(run.batch), point, (4, 4), textcoords="offset points", size=8, color=line.get_color())
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlabel="tokens/s", ylabel="median ms per token", xlim=(0, None), ylim=(0, None))
    return _svg(axes)


def _accepted(run: Run, source: Source) -> float:
    """Returns the percentage of a run's output that was drafted by one source."""
    figure = run.figures.get(f"accepted_from_{source.name.lower()}")
    return 100 * figure.mean if figure else 0.0


def _sources(runs: Sequence[Run]) -> str:
    axes, rows, left = _axes(1.0 + 0.28 * len(runs)), range(len(runs)), [0.0] * len(runs)
    for source in Source:
        if any(widths := [_accepted(run, source) for run in runs]):
            axes.barh(rows, widths, left=left, label=source.name.lower(), color=_COLOURS[source.name.lower()])
            left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set_yticks(rows, [f"{run.mode}, batch {run.batch}" for run in runs])
    axes.invert_yaxis()
    axes.set(xlabel="% of output tokens; the target's passes gave the rest", xlim=(0, 100))
    return _svg(axes)


def _line(axes: Axes, runs: Sequence[Run], name: str) -> None:
    mode, figures = runs[0].mode, [run.figures[name] for run in runs]
    means, spreads = [each.mean for each in figures], [each.stdev or 0.0 for each in figures]
    axes.errorbar([run.batch for run in runs], means, spreads, marker="o", capsize=3, label=mode, c=_COLOURS.get(mode))


def _threshold(history: Mapping[str, Any]) -> str:
    axes, passes = _axes(2.6), [each for each in history["passes"] if each["threshold"] is not None]
    origin = passes[0]["start"] if passes else 0.0
    times = [each["start"] - origin for each in passes]
    axes.plot(times, [each["rollback"] for each in passes], color="#000000", label="r")
    axes.plot(times, [each["threshold"] for each in passes], color="#D55E00", linestyle="--", label="r*")
    for mode in ("ordinary", "parallel", "plain"):
        _bars(axes, [(each["start"] - origin, each["seconds"]) for each in passes if each["mode"] == mode], -0.12, mode)
    axes.set(xlabel="seconds", ylabel="share of requests", ylim=(-0.14, 1.04))
    return _svg(axes)


def _timeline(history: Mapping[str, Any]) -> str:
    """Plots the stretch with the most speculative passes. Of several, it takes the nearest to the middle."""
    every = history["passes"]
    speculative = [not each["prefill"] and each["mode"] != "plain" for each in every]
    starts = range(max(1, len(every) - _TIMELINE_PASSES + 1))
    first = max(starts, key=lambda at: (sum(speculative[at : at + _TIMELINE_PASSES]), -abs(2 * at - len(starts))))
    passes = every[first : first + _TIMELINE_PASSES]
    axes, origin, end = _axes(2.0), passes[0]["start"], passes[-1]["start"] + passes[-1]["seconds"]
    for kind in ("prefill", "ordinary", "parallel", "plain"):
        chosen = [each for each in passes if kind == ("prefill" if each["prefill"] else each["mode"])]
        _bars(axes, [(each["start"] - origin, each["seconds"]) for each in chosen], 0.14, kind, edge=1)
    spans = []
    for each in history["errands"]:
        if each["start"] < end and each["start"] + each["seconds"] > origin:
            busy = each["drafting_seconds"] + each["reading_seconds"]  # Drawn midway between request and reply.
            spans.append((each["start"] - origin + (each["seconds"] - busy) / 2, busy))
    _bars(axes, spans, 0.0, "drafting", edge=1)
    axes.set_yticks([0.05, 0.19], ["drafter", "target"])
    axes.set(xlabel="seconds", xlim=(0, end - origin))
    return _svg(axes)


def _bars(axes: Axes, spans: list[tuple[float, float]], bottom: float, kind: str, edge: float = 0) -> None:
    if spans:
        axes.broken_barh(spans, (bottom, 0.1), facecolors=_COLOURS[kind], edgecolor="white", lw=edge, label=kind)


def _axes(height: float) -> Axes:
    axes = Figure(figsize=(8, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "spectre"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
