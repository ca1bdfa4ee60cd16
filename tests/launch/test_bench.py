"""`spectre bench`, and the commands that take its report. No time is asserted."""

import datetime
import html.parser
import importlib.metadata
import json
import shlex
import threading
from pathlib import Path
from unittest import mock

import pytest

from launch.arguments import build_parser
from launch.cli import main
from spectre_jax.tools.bench.page import render
from spectre_jax.tools.bench.results import Report, Sample, figures
from tests.support.engines import SMALL_FLAGS, compiling_on_demand, eventually, pair
from tests.support.http import serving
from tests.support.mock_server import closed_port, mock_server
from tests.support.patience import serve_sweep_patiently
from tests.support.sweeps import exhaustive

MARKUP = '<script>alert(1)</script><img src="x">'
QUICK = ["--max-new-tokens=8", "--repeats=2"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src")) and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


def means(run):
    return {name: figure["mean"] for name, figure in run["figures"].items()}


def test_figures_against_a_worked_example():
    samples = [Sample(0, 1, 3, 5, 2), Sample(1, 4, 10, 7, 2), Sample(0, error="no")]
    found = figures(samples)
    assert (found["throughput"], found["accept_length"], found["failed"]) == (1.2, 2.5, 1)
    assert (found["ttft_p50"], found["ttft_p90"], found["tpot_p50"]) == pytest.approx((2000, 2800, 750))


@pytest.mark.parametrize("api", ["generate", "completions", "chat"])
def test_each_api_gets_the_load_that_was_asked_for(plain, target_model, tmp_path, api):
    (tmp_path / "longbench").write_text(json.dumps({"context": "x" * 900, "input": "", "dataset": "lcc"}))
    with serving(plain, api_key="hush") as client:
        flags = [f"--url={client.http.base_url}/v1", f"--api={api}", "--api-key=hush", "--max-concurrency=3"]
        flags.append(f"--dataset={tmp_path / 'longbench'}")
        assert main(["bench", *flags, *QUICK, "--request-rate=200", f"--output={tmp_path / 'out'}"]) == 0
        assert client.service.metrics.generated_tokens == (1 + 2 * 6) * 8
    (run,) = json.loads((tmp_path / "out").read_text())["runs"]
    assert len(run["figures"]["tpot_p99"]["repeats"]) == 2
    assert (run["batch"], means(run)["failed"]) == (3, 0)
    assert "hush" not in (tmp_path / "out").read_text()
    about = json.loads((tmp_path / "out").read_text())["about"]
    said = [about[name] for name in ("model", "drafter", "hardware", "dtype")]
    assert said == [target_model, "none", "1 cpu device(s)", "float32"]
    assert about["server flags"] == "none, or only for the settings below"
    assert "chunked_prefill_size 16" in about["server settings, given or chosen at start-up"]
    assert "1 cut in the middle" in about["prompts"]
    assert build_parser().parse_args(shlex.split(about["command"])[1:]).request_rate == 200
    assert about["version"] == f"spectre-jax {importlib.metadata.version('spectre-jax')}"
    assert datetime.datetime.strptime(about["date"], "%Y-%m-%d %H:%M UTC").year >= 2025


@pytest.mark.slow
def test_drafter_that_dies_meanwhile_gets_a_warning_everywhere(target_model, draft_model, tmp_path, capsys):
    with pair(target_model, draft_model) as (target, drafter), serving(target) as client:
        command = ["bench", f"--url={client.http.base_url}", *QUICK]

        def is_healthy():
            assert main(command) == 0
            return "WARNING" not in capsys.readouterr().out and target.loop.engine.stats.accepted

        eventually(is_healthy)  # Drafts can be late on a busy machine.
        drafter.stop_drafting()
        assert main([*command, f"--output={tmp_path / 'out'}", f"--html={tmp_path / 'page'}"]) == 0
    warning = f"the drafter at 127.0.0.1:{drafter.draft_port} was down"
    assert warning in capsys.readouterr().out
    assert warning in Page(tmp_path / "page").text
    assert warning in json.loads((tmp_path / "out").read_text())["runs"][0]["warnings"][0]


def test_sglangs_description_is_copied_without_its_key_and_as_text(tmp_path, capsys):
    info = dict(model_path=MARKUP, api_key="hush", admin_api_key="hush", device="cuda", tp_size=8, dtype="auto")
    info |= dict(speculative_draft_model_path="head", disable_radix_cache=True, version="0.5.10")
    replies = {"/get_server_info": info, "/v1/models": {"data": [{"id": "m"}]}, "/v1/chat/completions": chunks(8)}
    with mock_server(lambda path, _: replies.get(path)) as url:
        assert main(["bench", f"--url={url}/?key=hush", "--api=chat", *QUICK, f"--html={tmp_path / 'page'}"]) == 0
    page = Page(tmp_path / "page")
    for text in (page.text, capsys.readouterr().out):
        assert "hush" not in text
        for said in (MARKUP, "head", "8 cuda device(s)", "--tp-size 8 --disable-radix-cache", "0.5.10"):
            assert said in text
    assert not {"script", "svg"} & set(page.tags)  # One batch size makes no chart.


def openai_only(generate):
    def answer(path, body):
        if path == "/v1/models":
            return {"data": [{"id": "other"}]}
        return generate(body) if path == "/v1/chat/completions" else None

    return mock_server(answer)


def chunks(tokens):
    return [{"choices": [{"delta": {"content": MARKUP}}]}, {"choices": [], "usage": {"completion_tokens": tokens}}]


def test_cap_is_reached_and_never_passed_and_markup_stays_text(tmp_path):
    inside, most, pairs = set(), [], threading.Barrier(2, timeout=60)

    def generate(body):
        inside.add(body["seed"])
        most.append(len(inside))
        pairs.wait()
        inside.remove(body["seed"])
        return chunks(8)

    (tmp_path / "prompts.txt").write_text(MARKUP)
    flags = [f"--dataset={tmp_path / 'prompts.txt'}", f"--html={tmp_path / 'page'}", "--warmup-requests=0"]
    with openai_only(generate) as url:
        assert main(["bench", f"--url={url}", "--api=chat", "--max-concurrency=2", *flags, *QUICK]) == 0
    assert (len(most), max(most)) == (8, 2)
    page = Page(tmp_path / "page")
    assert page.text.count(MARKUP) == 2
    assert not {"script", "img"} & set(page.tags)


@pytest.mark.parametrize(
    ("events", "message"),
    [(chunks(8)[:1], "before its answer"), (chunks(5), "short"), ([{"error": {"message": "oh"}}], "oh"), ([3], "form")],
)
def test_failed_requests_are_counted_and_fail_the_run(tmp_path, capsys, events, message):
    with openai_only(lambda body: events if body["seed"] == 2 else chunks(8)) as url:
        assert main(["bench", f"--url={url}", "--api=chat", *QUICK, f"--output={tmp_path / 'out'}"]) == 1
    assert message in capsys.readouterr().err
    assert json.loads((tmp_path / "out").read_text())["runs"][0]["figures"]["failed"]["repeats"] == [1, 0]


def test_background_traffic_runs_beside_the_load(tmp_path):
    visits = threading.Semaphore(0)

    def slow(_):
        assert all(visits.acquire(timeout=60) for _ in range(3))
        return chunks(8)

    with openai_only(slow) as url, openai_only(lambda _: visits.release() or chunks(8)) as drafter:
        flags = [f"--url={url}", f"--background-url={drafter}", "--background-rate=100", "--warmup-requests=0"]
        assert main(["bench", *flags, "--api=chat", *QUICK, f"--output={tmp_path / 'out'}"]) == 0
    assert "background_tpot_p50" in json.loads((tmp_path / "out").read_text())["runs"][0]["figures"]


@pytest.fixture
def closed():
    with closed_port() as address:
        yield f"--url={address}"


def test_each_mistake_gets_one_line(closed, tmp_path, capsys):
    (tmp_path / "taken").write_text("mine")
    for flags, message in [
        ([closed, f"--html={tmp_path / 'page'}"], "no answer from"),
        ([closed, f"--output={tmp_path / 'taken'}"], "exists"),
        ([closed, "--tp=2"], "go with --sweep"),
        ([closed, "--repeats=0"], "repeats"),
        ([closed, "--background-rate=1"], "go together"),
        (["--url=ftp://"], "URL has the form"),
        (["--sweep"], "needs --model"),
        (["--sweep", "--model=m", "--drafter=127.0.0.1:1", "--pin"], "--draft-model"),
    ]:
        assert main(["bench", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("taken", "mine")]


@pytest.mark.slow
def test_mistake_that_the_sweeps_own_process_finds_gets_one_line(capsys):
    assert main(["bench", "--sweep", "--model=./nowhere", "--draft-model=./nowhere"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "not a folder" in line


@pytest.mark.slow
def test_sweep_runs_each_mode_and_a_trace_replays_it(target_model, draft_model, tmp_path, capsys):
    sweep, trace, predicted = (tmp_path / name for name in ("sweep", "trace", "predicted"))
    models = [f"--model={target_model}", f"--draft-model={draft_model}", *SMALL_FLAGS[:2], "--max-new-tokens=40"]
    flags = ["--batch-sizes", "1", "2", "--repeats=1", f"--output={sweep}", f"--html={tmp_path / 'page'}"]
    with mock.patch("launch.sweep_server._serve", serve_sweep_patiently):  # A late draft would cost accepted tokens.
        assert main(["bench", "--sweep", *models, *flags]) == 0
    runs = {(run["mode"], run["batch"]): run for run in json.loads(sweep.read_text())["runs"]}
    assert len(runs) == 10
    assert len({(batch, run["example"][1]) for (_, batch), run in runs.items()}) == 2
    for mode in ("plain", "ordinary", "parallel"):
        assert {each["mode"] for each in runs[mode, 2]["history"]["passes"]} - {"plain"} == {mode} - {"plain"}
    for mode in ("ordinary", "parallel"):  # The others go by their timings, and on a pair this tiny may not speculate.
        assert max(means(runs[mode, batch])["accept_length"] for batch in (1, 2)) > 1
    page = Page(tmp_path / "page")
    assert (page.tags.count("svg"), page.links) == (11, [])

    assert main(["trace", *models, "--num-prompts=5", f"--output={trace}"]) == 0
    assert main(["simulate", f"--trace={trace}", f"--times={sweep}", f"--output={predicted}"]) == 0
    assert "SIMULATED" in capsys.readouterr().out
    for report in (sweep, predicted):
        about = json.loads(report.read_text())["about"]
        said = [about[name] for name in ("model", "drafter", "hardware", "dtype")]
        assert said == [target_model, draft_model, "1 cpu device(s)", "float32"]
    # What a waited-for chain gets accepted depends on no time, so the trace must give what the real pair gave.
    simulated = next(run for run in json.loads(predicted.read_text())["runs"] if run["mode"] == "ordinary")
    assert (
        1.2 < means(simulated)["accept_length"] == pytest.approx(means(runs["ordinary", 1])["accept_length"], rel=0.15)
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["lookup", exhaustive("none"), exhaustive("local")])
def test_sweep_without_a_remote_drafter_is_plotted_and_simulated(target_model, draft_model, tmp_path, source):
    sweep, trace, serial, overlapped, page = (tmp_path / name for name in ("sweep", "trace", "one", "two", "page"))
    flags, modes = {
        "lookup": (["--speculative-algorithm=NGRAM"], ["plain", "default"]),
        "none": (["--kv-cache-dtype=fp8_e4m3"], ["plain"]),
        "local": ([f"--draft-model={draft_model}", "--draft-placement=shared"], ["plain", "ordinary"]),
    }[source]
    models = [f"--model={target_model}", *SMALL_FLAGS, "--max-new-tokens=100", *flags]
    chosen = ["--modes", *modes] if source == "local" else []
    assert (
        main(
            [
                "bench",
                "--sweep",
                *models,
                *chosen,
                "--batch-sizes=2",
                "--repeats=1",
                f"--output={sweep}",
                f"--html={page}",
            ]
        )
        == 0
    )
    with compiling_on_demand():
        assert main(["trace", *models, "--num-prompts=5", f"--output={trace}"]) == 0
    for output, host_ms in ((serial, 0), (overlapped, 1000)):
        inputs = [f"--trace={trace}", f"--times={sweep}", f"--host-ms={host_ms}"]
        assert main(["simulate", *inputs, *chosen, f"--output={output}"]) == 0

    measured, *simulated = (json.loads(each.read_text())["runs"] for each in (sweep, serial, overlapped))
    assert [[run["mode"] for run in runs] for runs in (measured, *simulated)] == [modes] * 3
    assert ("by source" in Page(page).text) == ("Latency against" in Page(page).text) == (source != "none")
    if source == "none":
        assert "--kv-cache-dtype fp8_e4m3" in Page(page).text
        return
    found, share = means(measured[1]), f"accepted_from_{source}"
    assert 0 < found[share] == pytest.approx(0.99 * (1 - 1 / found["accept_length"]))  # Prefill gives one in 100.
    # Lookup finds less in overlapped rounds, and the machine's timing decides how many of those there are.
    least, most = sorted(means(runs[1])[share] for runs in simulated)
    assert 0.75 * least < found[share] < 1.25 * most


def test_report_of_format_1_still_renders():
    report = Report.model_validate_json((Path(__file__).with_name("format_1") / "sweep.json").read_text())
    assert "<td>plain</td><td>1.00</td>" in render(report)


def test_no_prompt_is_sent_twice_and_a_run_that_is_cut_short_says_so(tmp_path, capsys):
    seeds = []

    def generate(body):
        seeds.append(body["seed"])
        return chunks(8) if len(seeds) <= 12 else None

    with openai_only(generate) as url:
        flags = ["--api=chat", "--batch-sizes", "1", "2", "--warmup-requests=0", f"--output={tmp_path / 'out'}"]
        assert main(["bench", f"--url={url}", *flags, *QUICK]) == 1
    assert sorted(seeds) == list(range(16))
    assert "CUT SHORT" in capsys.readouterr().out
    runs = json.loads((tmp_path / "out").read_text())["runs"]
    assert [len(run["figures"]["throughput"]["repeats"]) for run in runs] == [2, 1]
