import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from nni_nads.data.reader import open_data


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("no Chromium")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def opened(browser):
    """Opens a file on a phone with nothing stored. Any error or request fails the test."""
    contexts, troubles = [], []

    def open_file(path, before=None, **options):
        contexts.append(browser.new_context(viewport={"width": 360, "height": 640}, **options))
        tab = contexts[-1].new_page()
        tab.on("pageerror", troubles.append)
        tab.on("console", troubles.append)
        if before:
            tab.add_init_script(before)
        tab.goto(path.as_uri())
        return tab

    yield open_file
    for context in contexts:
        context.close()
    assert not troubles


@pytest.fixture(scope="session")
def save_digits():
    def save(data, paths):
        images = open_data(data).read(range(len(paths)), (1, 8, 8)).values
        for path, image in zip(paths, images, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(path)

    return save
