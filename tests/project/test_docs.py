"""The examples in the README and the docs run, and the links lead somewhere."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import patch_list
import pytest
from support import FIXTURES, ROOT

from bisect_repro.diagnosis.cause import Cause

README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
USERS_PAGES = [page for page in PAGES if page.parent.name != "contributing"]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def steady(report):
    """The report's words, without the figures that change from run to run."""
    return re.sub(r"\d[\d,.e+-]*", "N", " ".join(report.split()))


def test_the_readme_commands_print_what_it_shows():
    shutil.copytree(FIXTURES, "fixtures")
    Path(".venv").symlink_to(sys.prefix)  # stands in for the set-up, which CI runs
    commands = [part.strip() for block in blocks(README, "sh") for part in re.split("&&|\n", block)]
    ours = [command for command in commands if command.startswith((".venv/bin/bisect-repro", "bisect-repro"))]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    done = [subprocess.run(each, shell=True, capture_output=True, text=True, env=os.environ | path) for each in ours]

    assert [each.returncode for each in done] == [1, 0, 0, 1], [each.stderr for each in done]
    (shown,) = blocks(README, "text")
    assert all(steady(part) in steady(done[0].stdout) for part in shown.split("[…]")), done[0].stdout
    assert "an extra draw in run B" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["docs/usage.md", "docs/languages.md"])
def test_python_examples_run(page):
    (example,) = blocks((ROOT / page).read_text(encoding="utf-8"), "python")
    names = {}
    exec(example, names)
    assert "bisect_repro" in names


def prose(page):
    """The page without its blocks of code, whose comments resemble headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    named = re.findall(r"(?<![\w/])(?:fixtures|tests)/[\w/]+\.\w+", text)
    assert [path for path in named if "NAME" not in path and not (ROOT / path).exists()] == []


def test_every_cause_has_a_section_and_every_page_is_listed():
    assert set(Cause) <= anchors(ROOT / "docs/causes.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in README] == []


def test_the_list_of_patches_is_what_a_recording_replaces():
    page = patch_list.PAGE.read_text(encoding="utf-8")
    assert page[page.index(patch_list.HEADER) :] == patch_list.table(), "run python tests/patch_list.py"


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("bisect_repro/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r"^\| `([^`]*)`", page, re.MULTILINE)
    assert quoted and [message for message in quoted if message not in texts] == []


def test_pages_that_the_code_names_exist():
    files = [file for folder in ("bisect_repro", "tests", "fixtures") for file in ROOT.glob(f"{folder}/**/*.py")]
    code = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = set(re.findall(r"docs/[\w/]+\.md", code))
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("page", USERS_PAGES, ids=lambda page: page.name)
def test_users_pages_do_without_the_words_of_the_code(page):
    words = re.sub(r"\]\([^)]*\)|`[^`]*`", "", prose(page))
    assert re.findall(r"\b(?:(?:a|one|last) look|shadow|stand-in|keeper|site|sketch)s?\b", words, re.IGNORECASE) == []
