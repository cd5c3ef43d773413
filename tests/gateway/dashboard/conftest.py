import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@pytest.fixture(scope="module")  # Playwright holds this thread's event loop, which others need
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("the dashboard's tests need `chromium` on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", *_OFF_THE_NETWORK]
        )


@pytest.fixture
def page(browser):
    """A test fails if its page throws, or breaks its own security policy."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
