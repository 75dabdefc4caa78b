"""The HTML report in a real Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from report_support import MARKUP, SHOWN_MARKUP, checked, extra_draw, write_hostile_pair, write_pair

import bisect_repro

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Each piece of visible text, with its colour and the first opaque colour behind it.
COLOURS = """() => [...document.querySelectorAll('main *')]
    .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
    .map(e => {
        let behind = e;
        while (getComputedStyle(behind).backgroundColor == 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
        const style = getComputedStyle(e);
        const ink = e instanceof SVGElement ? style.fill : style.color;
        return [e.textContent, ink, getComputedStyle(behind).backgroundColor];
    })"""


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found, args=QUIET)


@pytest.fixture
def visit(browser):
    contexts = []

    def visit(report, **options):
        report.save("report.html")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.noticed = []
        page.on("request", lambda request: page.noticed.append(request.url))
        for trouble in ("console", "pageerror", "dialog"):
            page.on(trouble, lambda event: page.noticed.append(event))
        page.goto(Path("report.html").absolute().as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast_ratio(*colours):
    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def test_the_first_screen_says_it_all_and_nothing_is_loaded(visit, contrast):
    page = visit(contrast(extra_draw), viewport={"width": 1280, "height": 800}, java_script_enabled=False)

    assert page.noticed == [page.url]
    assert page.inner_text("h1") == "Runs diverge at step 2, in the forward pass of layer 2"
    assert "an extra draw in run B" in page.inner_text(".cause")
    assert "torch.rand(1)" in page.locator(".finding pre").first.inner_text()
    fix = page.locator(".fix").bounding_box()
    assert fix["y"] + fix["height"] < 800
    sections = [section.get_attribute("id") for section in page.locator("section[id]").all()]
    assert sections == ["map", "curves", "footprint", "ops", "chain", "environment", "unobserved"]
    assert all(picture.bounding_box()["height"] > 50 for picture in page.locator("svg").all())


@pytest.mark.parametrize("scripts", [True, False])
def test_choosing_a_cell_shows_its_detail(scripts, visit, contrast):
    page = visit(contrast(extra_draw), java_script_enabled=scripts)
    detail = page.locator(".detail:visible")
    assert "Step 2 · Activations · 2 (Dropout)" in detail.inner_text()

    page.locator("tr", has=page.locator("th[title='loss']")).locator("label").nth(1).click()
    assert "Step 1 · Loss" in detail.inner_text() and "identical" in detail.inner_text()

    page.keyboard.press("ArrowRight")
    assert "Step 2 · Loss" in detail.inner_text() and "relative error" in detail.inner_text()
    assert detail.bounding_box() == page.locator(".panel").bounding_box()


@pytest.mark.parametrize(
    ("scheme", "media", "dark"), [("light", "screen", 0), ("dark", "screen", 1), ("dark", "print", 0)]
)
def test_text_is_legible_and_shades_are_ordered_by_lightness(scheme, media, dark, visit, contrast):
    contrast(extra_draw)
    page = visit(checked("run0.h5", "run1.h5", stopped="Ctrl-C"))
    page.emulate_media(color_scheme=scheme, media=media)

    def background(selector):
        return luminance(page.eval_on_selector(selector, "e => getComputedStyle(e).backgroundColor"))

    texts = page.evaluate(COLOURS)
    assert len(texts) > 100 and [text for text in texts if contrast_ratio(*text[1:]) < 4.5] == []
    assert (background("body") < 0.1) == dark
    shades = [background(f".legend .s{number}") for number in range(8)]
    assert shades == sorted(shades, reverse=not dark)
    assert all(page.locator(".map i").all_inner_texts())


@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (700, "print")])
def test_nothing_runs_off_a_phone_or_a_sheet(width, media, visit):
    pair = write_pair(steps=1200, layers=3, name="encoder.blocks.attention.projection." * 3, source="x" * 300)
    page = visit(checked(*pair), viewport={"width": width, "height": 800})
    page.emulate_media(media=media)

    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_markup_stays_text(visit):
    page = visit(checked(*write_hostile_pair(), notes=[MARKUP], edits=[MARKUP], environment={"X": MARKUP}))

    assert page.noticed == [page.url]
    assert page.locator("img, script, a").count() == 0
    assert page.locator(".finding code").first.inner_text() == SHOWN_MARKUP
    assert SHOWN_MARKUP in page.inner_text("h1") and SHOWN_MARKUP in page.title()
    assert page.locator(".map th[scope=row]").first.get_attribute("title") == f"{SHOWN_MARKUP}0"


def test_the_notebook_frame_shows_the_report(browser):
    page = browser.new_page()
    page.set_content(bisect_repro.compare(*write_pair())._repr_html_())

    assert page.frame_locator("iframe").locator("h1").inner_text().startswith("Runs diverge at step 1")
    page.close()
