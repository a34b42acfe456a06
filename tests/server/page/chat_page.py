"""The chat page, as its tests use it."""

import json
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Locator, Page, expect
from scripted_proxy import ScriptedProxy, ScriptedReply
from serving import Json
from support import DATA, TARGET

FIXTURES = DATA / "page"
MEDIA = DATA / "media"
PHONE = {"viewport": {"width": 375, "height": 740}, "has_touch": True, "is_mobile": True}
# Without this, a test runs only in Chromium.
in_both_browsers = pytest.mark.parametrize("browser_name", ["chromium", "firefox"])
expect.set_options(timeout=60_000)

COUNT_RECORDS = """(table) => new Promise((resolve) => {
    const opening = indexedDB.open("kiln");
    opening.onsuccess = () => {
        const all = opening.result.transaction(table).objectStore(table).getAll();
        all.onsuccess = () => resolve(all.result.length);
        opening.result.close();
    };
})"""


class ChatPage:
    def __init__(self, page: Page, proxy: ScriptedProxy) -> None:
        self.page, self.proxy = page, proxy
        self.field = page.locator("#prompt")
        self.contents = page.locator(".message .content")
        self.links = page.locator("#conversations a")
        self.warnings = page.locator("#warnings")
        self.meter = page.locator("#context")
        self.last = page.locator(".assistant").last

    def visit(self, url: str) -> None:
        self.page.goto(url)
        self._wait_until_ready()

    def reload(self) -> None:
        self.page.reload()
        self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        """The server has answered the request for its models, in one way or another."""
        outcomes = "#model option, #first-run:not([hidden]), #warnings > *"
        self.page.locator(outcomes).first.wait_for(state="attached")

    def another_tab(self) -> "ChatPage":
        other = ChatPage(self.page.context.new_page(), self.proxy)
        other.visit(self.page.url)
        return other

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text: str) -> None:
        self.field.fill(text)
        self.field.press("Enter")

    def ask(self, text: str) -> ScriptedReply:
        self.say(text)
        return self.proxy.next_reply()

    def exchange(self, text: str, answer: str) -> Locator:
        self.ask(text).end(answer)
        return self.reply().locator(".content")

    def reply(self) -> Locator:
        """The last one, once it is done."""
        expect(self.last).to_have_attribute("aria-busy", "false")
        return self.last

    def configure(self, **fields: str) -> None:
        self.button("Settings").click()
        for name, value in fields.items():
            self.page.locator(f"[name={name}]").fill(value)
        self.button("Done").click()

    def row_button(self, title: str, name: str) -> Locator:
        """Returns a button of a conversation's row, which shows only under the pointer."""
        row = self.page.locator(".conversation", has_text=title)
        row.hover()
        return row.get_by_role("button", name=name)

    def import_file(self, data: bytes) -> None:
        self.page.locator("#file").set_input_files(
            {"name": "a.json", "mimeType": "application/json", "buffer": data}
        )

    def export(self) -> Json:
        with self.page.expect_download() as download:
            self.button("Export").click()
        return json.loads(Path(download.value.path()).read_bytes())

    def count_records(self, table: str) -> int:
        """This waits for every write that has begun."""
        return int(self.page.evaluate(COUNT_RECORDS, table))

    def shoot(self, name: str) -> None:
        """Only in Chromium: in Firefox, Playwright adds a style that the page's policy refuses."""
        browser = self.page.context.browser
        if browser and browser.browser_type.name != "chromium":
            return
        path = TARGET / "tmp" / "screenshots" / f"{name}.png"
        self.page.screenshot(path=path, animations="disabled")

    def check_accessibility(self) -> None:
        tags = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]
        options = {"runOnly": tags, "resultTypes": ["violations"], "preload": False}
        results = Axe().run(self.page, options=options)
        assert results.violations_count == 0, results.generate_report()
