"""The packed package, installed in a new Vite project, and the browsers that open its build."""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest
from browser_site import SOFTWARE_WEBGPU, Site, find_browser
from playwright.sync_api import sync_playwright
from support import ENVIRONMENT, HOME, KILN, REAL_MODEL, ROOT

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    [package] = (ROOT / "target" / "npm").glob("*.tgz")
    folder = shutil.copytree(HERE / "app", tmp_path_factory.mktemp("project") / "app")
    subprocess.run(["npm", "install", "--silent", "--no-audit", package], cwd=folder, check=True)
    subprocess.run(["npx", "vite", "build", "--logLevel=warn"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def real_model():
    pattern = "models/hub/huggingfacetb/smollm2-135m-instruct/*/model.gguf"
    if not any(HOME.glob(pattern)):
        subprocess.run([KILN, "pull", REAL_MODEL], env={**os.environ, **ENVIRONMENT}, check=True)
    return next(HOME.glob(pattern))


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Each browser has a profile on disk, since a private window keeps its files in memory."""
    with sync_playwright() as playwright, ExitStack() as stack:

        @cache
        def launch(name, *flags):
            options = {"executable_path": find_browser(name)}
            if name == "firefox":
                options["channel"] = "moz-firefox"
            else:
                options["args"] = ["--disable-quic", *flags]
            profile = tmp_path_factory.mktemp("profile")
            kind = getattr(playwright, name)
            return stack.enter_context(kind.launch_persistent_context(profile, **options))

        yield launch


@pytest.fixture
def site(project):
    """Its port is new, so the browser has stored nothing for it."""
    with closing(Site(project / "dist")) as site:
        yield site


@pytest.fixture
def hub(tmp_path):
    """Another origin, for models."""
    with closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def open_page(launch, site):
    """It fails the test if a page has an error that nothing catches."""
    faults = []
    with ExitStack() as stack:

        def open_page(browser=("chromium", *SOFTWARE_WEBGPU), url=site.url):
            page = stack.enter_context(launch(*browser).new_page())
            page.set_default_timeout(120_000)
            page.on("pageerror", lambda error: faults.append(error.message))
            page.goto(url)
            return page

        yield open_page
    assert faults == []


@pytest.fixture
def page(open_page):
    return open_page()
