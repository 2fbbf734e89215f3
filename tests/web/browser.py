"""A real `hpo-batch serve`, and a real Chromium that makes no connection of its own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.expected_conditions import url_changes
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage "
    "--hide-scrollbars --window-size=1240,900"
)


@contextmanager
def served(store):
    """The dashboard's URL, as the command prints it."""
    command = [sys.executable, "-m", "hpo_batch", "serve", "--port", "0", "--store", str(store)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()


@contextmanager
def chromium():
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in (*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * is_root):
            options.add_argument(flag)
        # Given the driver's path, Selenium downloads nothing.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
            yield opened


@contextmanager
def phone(page, width=360, height=640):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        yield
    finally:
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def texts(page, selector):
    """What each match shows, on one line."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].map(one => one.innerText ?? one.textContent)"
    )
    return [" ".join(text.split()) for text in page.execute_script(script, selector)]


def boxes(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(one => one.getBoundingClientRect())"
    return page.execute_script(script, selector)


def follow(page, label=None, *, css=None):
    """Click a link by its text, or the first match of a selector."""
    with _leaving(page):
        page.find_element(*((By.CSS_SELECTOR, css) if css else (By.LINK_TEXT, label))).click()


def submit(page, field, typed):
    with _leaving(page):
        page.find_element(By.NAME, field).send_keys(Keys.CONTROL, "a", Keys.NULL, typed, Keys.ENTER)


@contextmanager
def _leaving(page):
    before, waiting = page.current_url, WebDriverWait(page, 60, poll_frequency=0.05)
    yield
    waiting.until(url_changes(before))
    waiting.until(lambda _: page.execute_script("return document.readyState") == "complete")
