"""The text formats, and the numbers behind the pictures."""

import json
import re
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from markdown_it import MarkdownIt
from report_support import (
    LONG_LINE,
    MARKUP,
    SHOWN_MARKUP,
    checked,
    extra_draw,
    program,
    wide_model,
    write_hostile_pair,
    write_pair,
    write_run,
)
from support import fit

import bisect_repro
from bisect_repro.reports import markdown, phrases, terminal
from bisect_repro.reports.report import Report

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def saved(report, name, **options):
    report.save(name, **options)
    return Path(name).read_text(encoding="utf-8")


def details(report):
    return report.to_dict(details=True)["details"]


def test_the_map_shows_where_the_difference_begins_and_how_large_it_is(record):
    paths = [record(extra_draw, faulty) for faulty in (False, True)]
    errors = details(bisect_repro.compare(*paths))["map"]

    cells = {(row["group"], row["name"]): row["cells"] for row in errors["rows"]}
    assert (errors["steps"], errors["sampled"]) == ([0, 1, 2, 3, 4, 5], False)
    assert all(cell["state"] == "equal" for row in cells.values() for cell in row[:2])
    assert [cell["state"] for cell in cells["Activations", "0 (Linear)"][2:4]] == ["equal", "measured"]
    assert [key for key, row in cells.items() if any(cell["first"] for cell in row)] == [("Activations", "2 (Dropout)")]
    with bisect_repro.load(paths[0]) as first, bisect_repro.load(paths[1]) as second:
        a, b = first.activation(2, "2"), second.activation(2, "2")
    error = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
    assert cells["Activations", "2 (Dropout)"][2]["error"] == pytest.approx(error, rel=1e-5)


def test_a_sampled_map_keeps_the_first_difference_and_the_last_step(contrast):
    def train(faulty):
        fit(60, build=wide_model, before=lambda step, _: torch.rand(1) if faulty and step == 17 else None)

    errors = details(contrast(train, level="layers"))["map"]

    assert errors["sampled"] and {0, 16, 17, 18, 59} <= set(errors["steps"]) and len(errors["steps"]) <= 27
    assert len(errors["rows"]) <= 28 < errors["all_rows"]
    at = errors["steps"].index(17)
    assert [row["name"] for row in errors["rows"] if row["cells"][at]["first"]] == ["41 (Dropout)"]


def test_the_footprint_points_at_the_values_that_differ(contrast):
    def spoil(step, inputs):
        values = inputs.numpy().copy()
        values[5, 2:4] += step == 1
        return torch.from_numpy(values)

    def train(faulty):
        fit(prepare=spoil if faulty else lambda _, inputs: torch.from_numpy(inputs.numpy().copy()))

    report = contrast(train)

    footprint = details(report)["footprint"]
    assert (footprint["step"], footprint["differing"], footprint["values"]) == (1, 2, [])
    assert np.argwhere(footprint["shares"]).tolist() == [[5, 2], [5, 3]]
    values = report.to_dict(details=True, include_values=True)["details"]["footprint"]["values"]
    assert sorted(each["index"] for each in values) == [[5, 2], [5, 3]]
    assert float(values[0]["b"]) - float(values[0]["a"]) == pytest.approx(1)
    for name in ("r.html", "r.md", "r.json"):
        assert values[0]["a"] not in saved(report, name)
        assert values[0]["a"] in saved(report, name, include_values=True)


def test_ops_stand_side_by_side_and_the_chain_ends_at_the_origin(contrast):
    drawn = details(contrast(extra_draw))

    blamed = [row for row in drawn["ops"] if row["finding"]]
    assert [(row["a"]["op"], row["differs"]) for row in blamed] == [("aten.bernoulli_", "generator and outputs differ")]
    assert {row["differs"] for row in drawn["ops"][: drawn["ops"].index(blamed[0])]} == {""}
    assert (drawn["chain"][0]["role"], drawn["chain"][0]["op"]) == ("shows it", "output of Dropout")
    assert (drawn["chain"][-1]["role"], drawn["chain"][-1]["op"]) == ("extra draw in run B", "aten.rand")
    a, b = drawn["losses"]["a"], drawn["losses"]["b"]
    assert len(a) == 6 and a[:2] == b[:2] and a[2] != b[2]


def test_work_that_one_run_did_alone_has_an_empty_side(contrast):
    rows = details(contrast(lambda faulty: fit(prepare=lambda _, x: x.clamp(max=0.5) if faulty else x)))["ops"]

    assert [(row["a"], row["b"]["op"]) for row in rows if row["differs"] == "only in run B"] == [(None, "aten.clamp")]


def test_nan_is_never_bare_in_json_and_every_format_survives_it(contrast):
    report = contrast(lambda faulty: fit(prepare=lambda step, x: x * (float("nan") if faulty and step == 1 else 1.0)))
    odd = {"name": "limit", "a": float("nan"), "b": float("inf"), "relevant": False}
    report = Report(replace(report._outcome, context=[odd]))

    fields = json.loads(saved(report, "r.json"), parse_constant=pytest.fail)

    assert (fields["context"][0]["a"], fields["context"][0]["b"]) == ("nan", "inf")
    assert fields["details"]["losses"]["b"][1] == [1, None]
    assert 'class="not-finite' in saved(report, "r.html")
    assert "NaN or infinity" in saved(report, "r.md")


def test_markup_stays_text_in_the_terminal_and_in_json():
    report = bisect_repro.compare(*write_hostile_pair())

    text = terminal.render(report.to_dict(), width=1000)

    assert SHOWN_MARKUP in text and all(line.isprintable() for line in text.split("\n"))
    assert json.loads(saved(report, "r.json"))["findings"][0]["stack"][0]["source"] == MARKUP


def test_markup_stays_text_in_markdown():
    hostile = checked(*write_hostile_pair(), notes=[MARKUP], edits=[MARKUP], paste=["```", "</details>"])
    page = GITHUB.render(saved(hostile, "r.md"))

    ours = {"h3", "h4", "p", "strong", "pre", "code", "ul", "li", "details", "summary", "sub"}
    assert set(re.findall(r"<(\w+)", page)) == ours | {"table", "thead", "tbody", "tr", "th", "td"}
    assert page.count("<details>") == page.count("</details>")
    cells = [unescape(re.sub("</?code>", "", cell)) for cell in re.findall("<td>(.*)</td>", page)]
    assert cells.count(SHOWN_MARKUP) == 2
    assert "@all" not in re.sub("<code.*?</code>", "", page, flags=re.DOTALL)


@pytest.mark.parametrize(
    "text",
    [
        "__init__",
        "a*b*c",
        "a\\|b",
        "~~x~~",
        "$x$",
        "1. one",
        "12) x",
        "- x",
        "> q",
        "[x]: y",
        "f32[1](u)",
        "`@a`",
        "\\@a",
    ],
)
def test_escaped_markdown_reads_back_unchanged(text):
    page = GITHUB.render(f"- {markdown.text(text)}")

    assert unescape(re.sub("</?code>", "", page)) == f"<ul>\n<li>{text}</li>\n</ul>\n"


def test_enormous_names_keep_the_formats_within_their_limits():
    notes = [("blind spot", f"{number} " + "<" * 5000) for number in range(500)]
    pair = write_pair(steps=40, layers=40, name="<&" * 5000, source="|" * 5000, notes=notes)
    report = checked(*pair, experiments=[{"what": "<" * 5000, "result": "|" * 5000, "seconds": 1}] * 300)

    text = saved(report, "r.md")

    assert len(text) < 60_000 and "left out" in text and "**Cause:**" in text
    assert text.count("<details>") == text.count("</details>")
    assert len(saved(report, "r.html").encode()) < 2_000_000


def test_a_million_events_make_small_reports():
    report = bisect_repro.compare(*write_pair(steps=200, layers=100, ops=49))

    report.save_bundle("ticket.zip")

    assert report.to_dict()["runs"][0]["events"] == 1_000_000
    assert len(saved(report, "r.html").encode()) < 2_000_000
    assert len(saved(report, "r.md")) < 60_000
    assert Path("ticket.zip").stat().st_size < 25_000_000


def test_a_narrow_terminal_wraps_everything_but_what_is_copied(contrast, capsys, monkeypatch):
    contrast(extra_draw)
    monkeypatch.setenv("COLUMNS", "36")

    lines = program(capsys, "compare", "run0.h5", "run1.h5").out.splitlines()
    of_check = terminal.render(checked("run0.h5", "run1.h5").to_dict(), width=36).splitlines()

    too_wide = [line for line in lines + of_check[:-1] if len(line) > 36]
    assert [line for line in too_wide if " " in line.lstrip(" |")] == []  # only a single word may stick out
    assert of_check[-2:] == ["import torch", LONG_LINE]


def test_a_path_that_is_wider_than_the_terminal_stays_whole():
    path = "/data/projects/speech/experiments/large-batch/train.py:148"
    page = terminal.Page(36, False)
    page.add(f"The runs first differ at {path} in step 3.")
    assert page.text().splitlines() == ["The runs first differ at", path, "in step 3."]


@pytest.mark.parametrize(
    ("terminal_", "variables", "coloured"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (True, {"TERM": "dumb"}, False), (False, {}, False)],
)
def test_colour_needs_a_willing_terminal(terminal_, variables, coloured, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal_)
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)

    assert ("\x1b[" in program(capsys, "compare", *write_pair()).out) is coloured


@pytest.mark.parametrize("name", ["r.txt", "r.md", "r.html"])
def test_every_format_shows_what_check_did(name):
    reproducers = [{"script": "out/repro.py", "inputs": "out/inputs.npz"}]
    text = saved(checked(*write_pair(), reproducers=reproducers, stopped="the time limit"), name)

    wanted = ["proven", "They also differ", "Seed every generator", "the runs agree", LONG_LINE, "PYTHONHASHSEED=0"]
    wanted += ["Sort the labels", "out/repro.py", "out/inputs.npz", "cut off after", "Stopped early: the time limit"]
    assert [part for part in [*wanted, "the runs agreed", "12.3 s"] if part not in text] == []
    assert "bisect-repro check" not in text


@pytest.mark.parametrize("name", ["r.txt", "r.md", "r.html"])
def test_agreeing_runs_of_check_are_headed_by_its_summary(name):
    pair = [write_run(f"{side}.h5", faulty=False) for side in "ab"]
    report = checked(*pair, paste=[], environment={}, edits=[], experiments=[], verified=False)

    text = saved(report, name)

    assert "No difference in 2 runs of 40 steps" in text
    assert "What to change" not in text and "deterministic" not in text


@pytest.mark.parametrize("options", [{"level": "steps"}, {"level": "layers"}, {"budget": 0}, {"steps": "2:4"}])
@pytest.mark.parametrize("tolerant", [False, True])
def test_coarse_captures_are_drawn_too(options, tolerant, contrast):
    report = contrast(extra_draw, compare={"tolerant": tolerant}, **options)

    page = saved(report, "r.html")

    assert all(f'id="{part}"' in page for part in ("map", "errors", "losses", "ops"))
    assert ('id="chain"' in page) == (len(details(report)["chain"]) > 1)
    assert "Runs diverge at step 2" in saved(report, "r.md")


def test_a_notebook_shows_the_page_in_a_frame_and_a_console_the_text():
    report = bisect_repro.compare(*write_hostile_pair())

    shown = DisplayFormatter().format(report)[0]

    assert shown["text/plain"] == str(report)
    assert shown["text/html"].count("<") == 2
    assert unescape(re.search('srcdoc="([^"]*)"', shown["text/html"])[1]) == saved(report, "r.html")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--report", "r.pdf"], ".html, .md"),
        (["--report", "missing/r.html"], "does not exist"),
        (["--bundle", "ticket.tar"], "must end with .zip"),
        (["--include-values"], "needs --report or --bundle"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(options, says, capsys):
    done = program(capsys, "compare", "no-a.h5", "no-b.h5", *options)

    assert (done.status, done.out) == (2, "") and says in done.err


@pytest.mark.parametrize(
    ("fix", "is_code"),
    [
        ("torch.manual_seed(0)", True),
        ("with torch.random.fork_rng(): ...", True),
        ("Seed it at the top of the script, outside that block:", False),
        ("Put it inside: with torch.random.fork_rng(): ...", False),
        ("Use the same seed in both runs.", False),
    ],
)
def test_only_code_is_set_as_code(fix, is_code):
    assert phrases.is_code(fix) == is_code


def test_the_line_of_a_comprehension_is_shown_once(contrast):
    def work(faulty):
        torch.manual_seed(0)
        inputs = [torch.ones(2) * (1 + faulty) for _ in range(1)]
        torch.nn.Linear(2, 2)(inputs[0])

    report = contrast(work)

    assert "The second operand of aten.mul is 1 in run A and 2 in run B." in report.findings[0].evidence
    assert [saved(report, name).count("inputs = [torch.ones(2)") for name in ("r.txt", "r.md")] == [1, 1]


def test_a_page_draws_no_curve_of_one_point_and_says_when_the_map_shows_nothing(contrast):
    def average(faulty):
        model = fit(2)
        torch.save(model[0].weight.detach() * (0.5 + faulty), "average.pt")

    one_step = saved(bisect_repro.compare(*write_pair(steps=1)), "one.html")
    after_training = saved(contrast(average), "after.html")

    assert 'id="errors"' not in one_step and "All of these are identical" not in one_step
    assert "All of these are identical" in after_training
