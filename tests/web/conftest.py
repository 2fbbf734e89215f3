import pytest

from tests.web.browser import chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    browser.get_log("browser")
    browser.get(url)
    yield browser
    assert browser.get_log("browser") == []  # where a refused script or a failed load would show
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
