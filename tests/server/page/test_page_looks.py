"""Layout and accessibility. Screenshots are left in target/tmp/screenshots."""

from collections.abc import Callable

from chat_page import FIXTURES, PHONE, ChatPage
from playwright.sync_api import expect

SMALL_TARGETS = """() => [...document.querySelectorAll("button, select, input, summary, nav a")]
    .filter((it) => it.checkVisibility() && Math.min(it.offsetWidth, it.offsetHeight) < 44)
    .map((it) => it.outerHTML)"""


def show_samples(chat: ChatPage) -> None:
    for name, count in [("version-1.json", 2), ("version-2.json", 3)]:
        chat.import_file((FIXTURES / name).read_bytes())
        expect(chat.links).to_have_count(count)
    chat.visit(f"{chat.proxy.url}/#ramp")
    chat.reload()
    expect(chat.page.get_by_role("cell")).to_have_count(8)


def check_in_light_and_dark(chat: ChatPage, name: str) -> None:
    backgrounds = set()
    for scheme in ("dark", "light"):
        chat.page.emulate_media(color_scheme=scheme)
        chat.shoot(f"{name}-{scheme}")
        chat.check_accessibility()
        backgrounds.add(chat.page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert chat.page.locator("#scroller").evaluate("it => it.scrollWidth <= it.clientWidth")
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)


def test_a_desktop_fits_and_is_accessible(chat: ChatPage) -> None:
    show_samples(chat)
    check_in_light_and_dark(chat, "desktop")
    chat.button("Settings").click()
    chat.check_accessibility()
    chat.shoot("settings")


def test_a_phone_fits_and_has_large_targets(open_page: Callable[..., ChatPage]) -> None:
    chat = open_page(**PHONE)
    show_samples(chat)
    expect(chat.page.locator("#sidebar")).to_be_hidden()
    check_in_light_and_dark(chat, "phone")
    for name in ["Settings", "Models", "Conversations"]:
        chat.page.keyboard.press("Escape")
        chat.button(name).click()
        if name == "Models":
            expect(chat.page.locator("#no-pull")).to_contain_text("--allow-pull")
            expect(chat.button("Chat with tiny")).to_be_visible()
        assert chat.page.evaluate(SMALL_TARGETS) == []
        chat.shoot(f"phone-{name.lower()}")
    chat.page.get_by_role("link", name="Stages").click()
    expect(chat.page.locator("#sidebar")).to_be_hidden()
    expect(chat.page.get_by_role("cell")).to_have_count(9)
