"""Nothing that the user gave the page is lost."""

import base64
import json
import random

from chat_page import FIXTURES, ChatPage, in_both_browsers
from playwright.sync_api import expect
from serving import Json

FIRST = (FIXTURES / "version-1.json").read_text(encoding="utf-8")


@in_both_browsers
def test_two_tabs_keep_each_others_changes_while_one_streams(chat: ChatPage) -> None:
    stream = chat.ask("One").write("Half")
    other = chat.another_tab()
    expect(other.contents).to_have_text(["One", "Half"])
    expect(other.last).to_contain_text("unfinished")
    other.exchange("Two", "Second")
    other.page.once("dialog", lambda dialog: dialog.accept("Renamed"))
    other.row_button("One", "Rename").click()
    expect(chat.links).to_have_text(["Renamed"])
    other.row_button("Renamed", "Delete").click()
    expect(chat.page.locator("#toasts")).to_contain_text("Another tab deleted")
    expect(chat.links).to_have_count(0)
    stream.end(" and the rest")
    other.button("Undo").click()
    other.links.click()
    whole = ["One", "Half and the rest", "Two", "Second"]
    expect(other.contents).to_have_text(whole)
    chat.reload()
    chat.page.bring_to_front()
    chat.links.click()
    expect(chat.contents).to_have_text(whole)
    expect(chat.links).to_have_text(["Renamed"])


def test_a_double_click_deletes_once_and_every_deletion_can_be_undone(chat: ChatPage) -> None:
    chat.import_file(FIRST.encode())
    chat.row_button("Stages", "Delete").dblclick(delay=100)
    expect(chat.page.get_by_role("button", name="Undo")).to_have_count(1)
    expect(chat.links).to_have_text(["Glaçure céladon"])
    chat.row_button("Glaçure", "Delete").click()
    expect(chat.page.get_by_role("button", name="Undo")).to_have_count(2)
    chat.button("Undo").click()
    chat.button("Undo").click()
    assert chat.export() == json.loads(FIRST)


def test_a_deleted_chat_is_erased_once_it_cannot_be_undone(chat: ChatPage) -> None:
    chat.page.clock.install()
    chat.exchange("Secret", "Kept")
    chat.row_button("Secret", "Delete").click()
    expect(chat.button("Undo")).to_be_visible()
    assert chat.count_records("messages") == 2
    chat.page.clock.fast_forward(31_000)
    assert chat.count_records("messages") == 0


@in_both_browsers
def test_drafts_and_edits_stay_with_their_chat(chat: ChatPage) -> None:
    chat.exchange("One", "First")
    chat.button("Retry").click()
    chat.proxy.next_reply().end("Second")
    chat.reply()
    chat.button("Edit").click()
    editor = chat.page.get_by_label("Edit the message")
    editor.fill("One, edited")
    chat.button("Previous version").click()
    expect(chat.last).to_contain_text("First")
    expect(editor).to_have_value("One, edited")
    chat.field.fill("For the old chat")
    chat.button("New chat").click()
    expect(chat.field).to_have_value("")
    chat.field.fill("For a new chat")
    chat.reload()
    expect(chat.field).to_have_value("For a new chat")
    chat.links.click()
    expect(chat.field).to_have_value("For the old chat")
    expect(editor).to_have_value("One, edited")
    editor.press("Escape")
    chat.button("Undo").click()
    expect(editor).to_have_value("One, edited")


# Firefox's driver counts each click as a first one. Made at once, these are close on any machine.
TWO_FIRST_CLICKS = """async () => {
    const make = () => new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 });
    const [first, second] = [make(), make()];
    document.getElementById("send").dispatchEvent(first);
    await new Promise((resolve) => setTimeout(resolve));
    document.getElementById("stop").dispatchEvent(second);
}"""


@in_both_browsers
def test_a_reply_goes_on_until_it_is_stopped(chat: ChatPage, browser_name: str) -> None:
    chat.field.fill("One")
    if browser_name == "firefox":
        chat.page.evaluate(TWO_FIRST_CLICKS)
    else:
        chat.button("Send").dblclick(delay=100)
    stream = chat.proxy.next_reply().write("a")
    chat.page.locator("#search").press("Escape")
    chat.button("New chat").click()
    chat.exchange("Two", "Elsewhere")
    stream.write("b")
    chat.page.get_by_role("link", name="One").click()
    stream.write("c")
    expect(chat.contents).to_have_text(["One", "abc"])
    expect(chat.last).to_have_attribute("aria-busy", "true")
    chat.field.press("Escape")
    expect(chat.reply()).to_contain_text("stopped")
    chat.reload()
    expect(chat.contents).to_have_text(["One", "abc"])


def document(conversations: list[Json]) -> str:
    return json.dumps(
        {"format": "kiln-conversations", "version": 1, "conversations": conversations}
    )


def noise(seed: int, size: int) -> str:
    """Text that the browser cannot compress."""
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()


def test_a_full_storage_takes_all_or_nothing_and_says_so(chat: ChatPage) -> None:
    devtools = chat.page.context.new_cdp_session(chat.page)
    origin = {"origin": chat.proxy.origin}
    devtools.send("Storage.overrideQuotaForOrigin", {**origin, "quotaSize": 300_000})
    many = [
        {
            "id": f"c{at}",
            "title": "Noise",
            "updated": at,
            "messages": [{"parent": -1, "role": "user", "content": noise(at, 10_000)}],
            "leaf": 0,
        }
        for at in range(60)
    ]
    chat.import_file(document(many).encode())
    expect(chat.warnings).to_contain_text(
        "Nothing was imported from a.json: the browser's storage is full"
    )
    assert chat.count_records("messages") == 0
    chat.button("Dismiss").click()

    large = noise(0, 400_000)
    file: Json = {"name": "large.txt", "mimeType": "text/plain", "buffer": large.encode()}
    chat.page.locator("#picker").set_input_files(file)
    expect(chat.page.locator("#files li")).to_have_count(1)
    chat.exchange("Large", "Kept")
    expect(chat.warnings).to_contain_text("only in this tab: the browser's storage is full")
    chat.button("New chat").click()
    chat.links.click()
    expect(chat.contents).to_have_text(["Large", "Kept"])
    [exported] = chat.export()["conversations"]
    assert base64.b64decode(exported["messages"][0]["attachments"][0]["data"]).decode() == large
    expect(chat.warnings).to_contain_text("only in this tab")

    devtools.send("Storage.overrideQuotaForOrigin", origin)
    chat.field.fill("There is room again")
    expect(chat.warnings).to_be_empty()
    chat.reload()
    expect(chat.contents).to_have_text(["Large", "Kept"])


@in_both_browsers
def test_the_first_storage_is_moved_whole_and_once(chat: ChatPage, browser_name: str) -> None:
    old = {
        f"kiln.conversation.{it['id']}": document([it]) for it in json.loads(FIRST)["conversations"]
    }
    unreadable = {"kiln.conversation.future": '{"format": "kiln-conversations", "version": 99}'}
    chat.page.evaluate("(items) => void Object.assign(localStorage, items)", old | unreadable)
    for _ in range(2):
        chat.reload()
        expect(chat.links).to_have_text(["Stages of a firing", "Glaçure céladon"])
        assert chat.page.evaluate("({...localStorage})") == unreadable
    assert chat.count_records("messages") == 5
    if browser_name == "chromium":
        assert chat.export() == json.loads(FIRST)


def test_exports_of_every_version_import_and_export_unchanged(chat: ChatPage) -> None:
    toasts = chat.page.locator("#toasts")
    chat.import_file(FIRST.replace("\n", "\r\n").encode("utf-16"))
    expect(toasts).to_contain_text("Imported 2")
    chat.import_file(FIRST.encode("utf-8-sig"))
    expect(toasts).to_contain_text("Imported 0")
    for text, outcome in [
        (FIRST.replace('"version": 1', '"version": 3'), "newer Kiln"),
        (FIRST.replace('"parent": 0', '"parent": 1'), "damaged"),
        (FIRST[:99], "not JSON"),
    ]:
        chat.import_file(text.encode())
        expect(chat.warnings).to_contain_text(outcome)
    assert chat.export() == json.loads(FIRST)
    second = (FIXTURES / "version-2.json").read_bytes()
    chat.import_file(second)
    expect(toasts).to_contain_text("Imported 1")
    expected = json.loads(second)
    expected["conversations"] += json.loads(FIRST)["conversations"]
    assert chat.export() == expected
    chat.page.locator("#search").fill("PEAK TEMP")
    expect(chat.links).to_have_text(["Stages of a firing"])


PUT_RECORDS = """(tables) => new Promise((resolve) => {
    const opening = indexedDB.open("kiln");
    opening.onsuccess = () => {
        const transaction = opening.result.transaction(Object.keys(tables), "readwrite");
        for (const [table, records] of Object.entries(tables))
            for (const record of records) {
                for (const file of record.value.attachments ?? []) file.blob = new Blob([file.blob]);
                transaction.objectStore(table).put(record);
            }
        transaction.oncomplete = () => resolve();
    };
})"""


def test_the_second_storage_opens(chat: ChatPage) -> None:
    chat.page.evaluate(PUT_RECORDS, json.loads((FIXTURES / "storage-2.json").read_bytes()))
    chat.reload()
    expect(chat.links).to_have_text(["Cones"])
    chat.links.click()
    expect(chat.contents).to_have_text(["Which cone?", "Cone 6."])
    expect(chat.page.locator(".user .attachments")).to_contain_text("log.txt")
    expect(chat.field).to_have_value("And for porcelain?")


def test_a_deletion_can_be_undone_after_a_reload(chat: ChatPage) -> None:
    chat.import_file(FIRST.encode())
    chat.row_button("Stages", "Delete").click()
    expect(chat.button("Undo")).to_be_visible()
    chat.reload()
    chat.button("Undo").click()
    assert chat.export() == json.loads(FIRST)


def test_two_tabs_that_start_chats_keep_their_own_drafts(chat: ChatPage) -> None:
    chat.field.fill("A long draft")
    other = chat.another_tab()
    other.exchange("Something else", "Done")
    expect(chat.links).to_have_text(["Something else"])
    expect(chat.field).to_have_value("A long draft")
    chat.reload()
    expect(chat.field).to_have_value("A long draft")


def test_an_export_without_the_storage_has_what_is_open_and_names_the_rest(chat: ChatPage) -> None:
    chat.import_file(FIRST.encode())
    expect(chat.links).to_have_count(2)
    chat.reload()
    chat.links.first.click()
    expect(chat.last).to_be_visible()
    upgrade = "new Promise((done) => { indexedDB.open('kiln', 3).onsuccess = () => done(); })"
    chat.page.evaluate(upgrade)
    assert chat.export()["conversations"] == json.loads(FIRST)["conversations"][:1]
    expect(chat.warnings).to_contain_text("could not be read of “Glaçure céladon”")


def test_a_turn_from_an_older_kilns_tab_is_moved_too(chat: ChatPage) -> None:
    def store(*texts: str) -> None:
        messages = [
            {"parent": at - 1, "role": ["user", "assistant"][at % 2], "content": text}
            for at, text in enumerate(texts)
        ]
        old = {"id": "x", "title": "X", "updated": len(texts), "messages": messages}
        text = document([{**old, "leaf": len(texts) - 1}])
        chat.page.evaluate("(text) => localStorage.setItem('kiln.conversation.x', text)", text)

    store("q", "a")
    chat.reload()
    chat.links.click()
    expect(chat.contents).to_have_text(["q", "a"])
    store("q", "a", "old q", "old a")
    chat.exchange("new q", "new a")
    chat.reload()
    expect(chat.contents).to_have_text(["q", "a", "new q", "new a"])
    [exported] = chat.export()["conversations"]
    assert {it["content"] for it in exported["messages"]} > {"old q", "old a", "new q", "new a"}
