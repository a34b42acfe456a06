"""One browser of each kind and one server, for all the tests of the chat page."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache

import pytest
from browser_site import find_browser
from chat_page import MEDIA, ChatPage
from playwright.sync_api import Browser, BrowserContext, sync_playwright
from scripted_proxy import PREFIX, ScriptedProxy
from serving import Json, Server
from support import TINY, serve

# The address bar's popups are pages of their own, and most of what a new context costs. This list
# replaces Playwright's, so it repeats those of its features that use the network or affect a test.
FEATURES_OFF = [
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,SpareRendererForSitePerProcess",
    "HttpsUpgrades,MediaRouter,DialMediaRouteProvider,OptimizationHints,PaintHolding,Translate",
    "AimEnabled,NetworkTimeServiceQuerying,AvoidUnnecessaryBeforeUnloadCheckSync",
]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    f"--disable-features={','.join(FEATURES_OFF)}",
    # A page at this name is not a secure context, although it comes from this machine.
    "--host-resolver-rules=MAP kiln.test 127.0.0.1",
]
FIREFOX_PREFERENCES: Json = {
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.newtab.preload": False,
}


@pytest.fixture(scope="package")
def launch() -> Iterator[Callable[[str], Browser]]:
    with sync_playwright() as playwright:

        @cache
        def launch(name: str) -> Browser:
            path = find_browser(name)
            if name == "firefox":
                # This channel drives an ordinary Firefox, through WebDriver BiDi.
                return playwright.firefox.launch(
                    channel="moz-firefox",
                    executable_path=path,
                    firefox_user_prefs=FIREFOX_PREFERENCES,
                )
            return playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)

        yield launch


@pytest.fixture
def browser_name() -> str:
    return "chromium"


@pytest.fixture(scope="package")
def small() -> Iterator[Server]:
    flags = f"--alias tiny,media -c 512 -t 1 --temp 0 --api-prefix {PREFIX} --allow-host kiln.test"
    with serve(TINY, MEDIA / "gemma4-audio.gguf", flags=flags) as server:
        yield server


@pytest.fixture
def open_page(
    launch: Callable[[str], Browser], browser_name: str, small: Server
) -> Iterator[Callable[..., ChatPage]]:
    """It fails the test if a page throws, breaks its policy, or fetches from elsewhere."""
    faults: list[str] = []
    own = ("http://127.0.0.1:", "http://kiln.test:", "blob:", "data:")

    def watch(context: BrowserContext) -> None:
        context.on("weberror", lambda it: faults.append(it.error.message))
        context.on("console", lambda it: faults.append(it.text) if "Policy" in it.text else None)
        context.on("request", lambda it: None if it.url.startswith(own) else faults.append(it.url))

    with ExitStack() as stack:

        def open_page(url: str = "", **options: Json) -> ChatPage:
            """Without a URL, it opens the small server's page through a proxy."""
            proxy = stack.enter_context(closing(ScriptedProxy(small.port)))
            options = {"viewport": {"width": 1100, "height": 760}, **options}
            context = stack.enter_context(launch(browser_name).new_context(**options))
            context.set_default_timeout(60_000)
            watch(context)
            chat = ChatPage(context.new_page(), proxy)
            chat.visit(url or proxy.url)
            return chat

        yield open_page
    assert faults == []


@pytest.fixture
def chat(open_page: Callable[..., ChatPage]) -> ChatPage:
    return open_page()
