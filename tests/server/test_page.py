"""The chat page, in headless Chromium. Screenshots are left in target/tmp/screenshots."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright
from serving import Json, Server
from support import ANSWER, DATA, QUESTION, REAL_MODEL, TARGET, serve

FIXTURE = DATA / "page" / "version-1.json"
BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser: Browser, real: Server) -> Iterator[Page]:
    """It fails the test if the page throws, breaks its policy, or fetches from elsewhere."""
    faults: list[str] = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        viewport={"width": 1100, "height": 760}, permissions=permissions
    ) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: faults.append(line.text) if "Policy" in line.text else None)
        page.on(
            "request",
            lambda it: None if it.url.startswith("http://127.0.0.1:") else faults.append(it.url),
        )
        page.goto(real.url)
        expect(page.get_by_label("Model", exact=True)).to_have_value("smol")
        yield page
    assert faults == []


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True).last


def say(page: Page, text: str) -> None:
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def reply(page: Page) -> Locator:
    """The last one, once it is done."""
    message = page.locator(".assistant").last
    expect(message).to_have_attribute("aria-busy", "false")
    return message


def configure(page: Page, **fields: str) -> None:
    button(page, "Settings").click()
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(value)
    button(page, "Save").click()


def add_to_requests(page: Page, **fields: object) -> None:
    def forward(route: Route) -> None:
        route.continue_(post_data=json.dumps({**(route.request.post_data_json or {}), **fields}))

    page.route("**/chat/completions", forward)


def dictate(page: Page, text: str) -> Locator:
    """Makes the model itself write `text`, through a grammar."""
    add_to_requests(page, grammar=f"root ::= {json.dumps(text)}")
    say(page, "Repeat.")
    return reply(page).locator(".content")


def import_file(page: Page, data: bytes) -> None:
    page.locator("#file").set_input_files(
        {"name": "a.json", "mimeType": "application/json", "buffer": data}
    )


def test_a_chat_is_streamed_measured_and_kept(page: Page) -> None:
    configure(page, max_tokens="7")
    say(page, QUESTION[0]["content"])
    expect(reply(page)).to_contain_text(ANSWER)
    expect(reply(page).locator(".speed")).to_contain_text("7 tokens")
    expect(reply(page).locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator("#context")).to_have_text("44 of 2,048 tokens")
    page.reload()
    expect(reply(page)).to_contain_text(ANSWER)
    page.keyboard.press("Control+Shift+O")
    expect(page.locator(".message")).to_have_count(0)
    page.get_by_role("link", name="What is the capital").click()
    expect(reply(page)).to_contain_text(ANSWER)


def test_settings_and_history_reach_the_server(page: Page) -> None:
    configure(page, system="Be brief.", temperature="0.5", max_tokens="3")
    say(page, "One")
    reply(page)
    with page.expect_request("**/chat/completions") as sent:
        say(page, "Two")
    body: Json = sent.value.post_data_json
    assert [message["role"] for message in body["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert (body["messages"][0]["content"], body["temperature"]) == ("Be brief.", 0.5)


def test_retry_and_edit_keep_what_they_replace(page: Page) -> None:
    configure(page, max_tokens="7")
    say(page, QUESTION[0]["content"])
    reply(page)
    button(page, "Retry").click()
    expect(reply(page).locator(".versions")).to_have_text("2 / 2")
    button(page, "Edit").click()
    page.get_by_label("Edit the message").fill("What is the capital of Italy?")
    page.keyboard.press("Enter")
    expect(reply(page)).to_contain_text("Rome")
    button(page, "Previous version").click()
    expect(reply(page)).to_contain_text(ANSWER)


def test_escape_stops_the_server_too(page: Page, real: Server) -> None:
    cancelled = real.metric("kiln_requests_cancelled_total")
    add_to_requests(page, ignore_eos=True)
    say(page, QUESTION[0]["content"])
    expect(page.locator(".assistant")).to_contain_text("Paris")
    page.keyboard.press("Escape")
    expect(reply(page)).to_contain_text("stopped")
    real.wait_until_idle()
    assert real.metric("kiln_requests_cancelled_total") == cancelled + 1


def test_a_refusal_is_shown(page: Page) -> None:
    say(page, "word " * 3000)
    expect(reply(page).get_by_role("alert")).to_contain_text("maximum context length is 2048")


def test_reasoning_is_folded(page: Page, thinker: Server) -> None:
    page.goto(thinker.url)
    say(page, QUESTION[0]["content"])
    thoughts = reply(page).locator(".reasoning .markdown")
    expect(thoughts).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).locator("visible=true").click()
    expect(thoughts).to_be_visible()
    expect(thoughts).to_contain_text("Paris")


def test_a_model_cannot_write_markup_or_make_the_page_fetch(page: Page, trap: str) -> None:
    text = f"<img src={trap}> <script>alert(1)</script> [a](javascript:alert(1)) ![b]({trap}/i)\n```<b>\n</code><i>\n```"
    content = dictate(page, text)
    expect(content).to_contain_text("<script>alert(1)</script>")
    expect(content.locator("img, script, b, i")).to_have_count(0)
    assert content.locator("a").evaluate_all("all => all.map(a => a.protocol)") == ["http:"] * 2
    button(page, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "</code><i>"


# The HTML is CommonMark's, but that an item's text is always a paragraph.
MARKDOWN = {
    "# A *b*\ntext": "<h1>A <em>b</em></h1><p>text</p>",
    "***a** b* ~~c~~ `` ` `` \\*": "<p><em><strong>a</strong> b</em> <del>c</del> <code>`</code> *</p>",
    "snake_case_name, 2 * 3 * 4, **open": "<p>snake_case_name, 2 * 3 * 4, **open</p>",
    "**Note:** `a*b*c`": "<p><strong>Note:</strong> <code>a*b*c</code></p>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
}
RENDER = """async (text) => {
    const { showMarkdown } = await import("./page/markdown.js");
    const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
    showMarkdown(whole, text);
    for (let end = Math.max(0, text.length - 200); end <= text.length; end += 1 + (text.length >> 8)) {
        showMarkdown(streamed, text.slice(0, end));
    }
    showMarkdown(streamed, text);
    return [whole.innerHTML, streamed.innerHTML];
}"""


def test_markdown_is_the_same_whole_and_streamed(page: Page) -> None:
    for text, html in MARKDOWN.items():
        assert page.evaluate(RENDER, text) == [html, html]
    # None may overflow the stack or hang.
    for unit in ("> ", "- ", "*a ", "[", "`", "[a](", "http://", "a|"):
        whole, streamed = page.evaluate(RENDER, unit * 20_000 + "x")
        assert whole == streamed and "x" in whole


def test_the_first_format_is_imported_and_exported_unchanged(page: Page) -> None:
    text = FIXTURE.read_text(encoding="utf-8")
    import_file(page, text.replace("\n", "\r\n").encode("utf-16"))
    expect(page.locator("#toast")).to_contain_text("Imported 2")
    for data, outcome in [
        (text.encode("utf-8-sig"), "Imported 0"),
        (text.replace('"version": 1', '"version": 2').encode(), "newer Kiln"),
        (text.replace('"parent": 0', '"parent": 1').encode(), "damaged"),
        (text[:99].encode(), "not JSON"),
    ]:
        import_file(page, data)
        expect(page.locator("#toast")).to_contain_text(outcome)
    page.get_by_role("link", name="Stages").hover()
    page.get_by_role("button", name="Delete").first.click()
    expect(page.get_by_role("link")).to_have_count(1)
    button(page, "Undo").click()
    with page.expect_download() as download:
        button(page, "Export").click()
    assert json.loads(Path(download.value.path()).read_bytes()) == json.loads(text)


def test_the_page_asks_for_a_key_and_offers_the_models(page: Page) -> None:
    models = [REAL_MODEL, DATA / "zoo" / "bert.gguf", REAL_MODEL]
    with serve(*models, flags="--alias one,bert,two --api-key secret -n 2") as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret\n")
        expect(page.locator("#model option")).to_have_text(["one", "two"])
        page.locator("#model").select_option("two")
        say(page, "Hello")
        expect(reply(page)).to_contain_text("2 tokens")
        assert "loaded two" in server.log and "loaded one" not in server.log


def test_it_fits_a_desktop_and_a_phone_in_light_and_dark(page: Page) -> None:
    def shoot(name: str) -> str:
        page.screenshot(path=TARGET / "tmp" / "screenshots" / f"{name}.png")
        assert page.locator("#scroller").evaluate("it => it.scrollWidth <= it.clientWidth")
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        return str(page.evaluate("getComputedStyle(document.body).backgroundColor"))

    shoot("empty")
    import_file(page, FIXTURE.read_bytes())
    page.get_by_role("link", name="Stages").click()
    page.reload()
    expect(page.get_by_role("cell")).to_have_count(9)
    expect(page.locator("#context")).to_be_visible()
    light = shoot("light")
    page.emulate_media(color_scheme="dark")
    assert shoot("dark") != light
    page.set_viewport_size({"width": 375, "height": 740})
    expect(page.locator("#sidebar")).to_be_hidden()
    shoot("phone")
    button(page, "Conversations").click()
    page.get_by_role("link", name="Stages").click()
    expect(page.locator("#sidebar")).to_be_hidden()
    button(page, "Settings").click()
    shoot("settings")
