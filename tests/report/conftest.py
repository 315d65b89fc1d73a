"""Reports in headless Chromium."""

import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest

from srr1_jax.report import write_report


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def show(browser):
    """Opens the report on some folders. No page may log an error or ask for anything but itself."""
    problems, pages = [], []

    def open_report(*folders, episodes=None, phone=False, fragment=""):
        address = Path(write_report(folders, episodes=episodes)).as_uri()
        screen = {"viewport": {"width": 390, "height": 844}, "has_touch": True} if phone else {}
        pages.append(page := browser.new_page(offline=True, **screen))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda sent: unquote(sent.url) == unquote(address) or problems.append(sent.url))
        page.goto(address + fragment)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert problems == []
