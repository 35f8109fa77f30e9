"""Chromium, with no way to any host."""

import shutil
from contextlib import contextmanager

HOSTILE = "<img src=x onerror=\"document.title='run'\"></div><script>document.title='run'</script>"


@contextmanager
def browser():
    """It runs an event loop, beside which a command cannot run."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "This test needs Chromium."
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield (opened := playwright.chromium.launch(executable_path=program, args=offline))
        opened.close()
