import shutil

import pytest

from tests.support.box import Box

ABROAD = """
[gateway]
workers = 1
[billing]
currency = "EUR"
[storefront]
page = false
name = "Kiosk"
cors_origins = ["https://app.example.com"]
country_code = "DE"
zero_data_retention = true
[storefront.usd_rates]
2020-01-01 = 1.1
2999-01-01 = 3
"""


@pytest.fixture(scope="session")
def abroad(tmp_path_factory):
    """Everything that the shared box is not: euros, CORS, no page, and a model with images."""
    folder = tmp_path_factory.mktemp("abroad")
    with Box(folder, "sim-vision", "--simulate", 1, settings=ABROAD) as box:
        box.inject(tokens_per_second=2000)
        yield box


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        pytest.skip("THE PAGE WAS NOT TESTED IN A BROWSER, since there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=path)
        yield launched
        launched.close()
