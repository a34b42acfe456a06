"""Files that are picked, pasted or dropped."""

import base64

from chat_page import MEDIA, ChatPage, in_both_browsers
from playwright.sync_api import expect
from serving import Json

PICTURE, SOUND = ((MEDIA / name).read_bytes() for name in ("a.png", "short.wav"))
HAND_OVER = """(field, [how, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const event = new Event(how, { bubbles: true, cancelable: true });
    field.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def hand_over(chat: ChatPage, how: str, name: str, kind: str, data: bytes) -> None:
    chat.field.evaluate(HAND_OVER, [how, name, kind, list(data)])


@in_both_browsers
def test_pictures_sound_and_text_reach_a_model_that_takes_them(chat: ChatPage) -> None:
    chat.proxy.is_scripted = False
    chat.configure(max_tokens="2")
    chat.page.locator("#model").select_option("media")
    files = chat.page.locator("#files li")
    chat.page.locator("#picker").set_input_files(MEDIA / "a.png")
    expect(files).to_have_count(1)
    hand_over(chat, "drop", "short.wav", "audio/wav", SOUND)
    expect(files).to_have_count(2)
    hand_over(chat, "paste", "notes.txt", "", "céladon".encode("utf-16"))
    expect(files).to_have_count(3)
    assert chat.count_records("drafts") == 1
    chat.reload()
    expect(files).to_have_count(3)
    chat.say("Look")
    expect(chat.reply()).to_contain_text("media · ")
    expect(chat.last.locator(".fault")).to_have_count(0)
    picture, sound, notes, text = chat.proxy.requests[0]["messages"][0]["content"]
    assert (
        picture["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"
    )
    assert base64.b64decode(sound["input_audio"]["data"]) == SOUND
    assert (
        "notes.txt" in notes["text"] and "\ncéladon\n" in notes["text"] and text["text"] == "Look"
    )
    chat.reload()
    expect(files).to_have_count(0)
    expect(chat.page.get_by_alt_text("a.png")).not_to_have_js_property("naturalWidth", 0)
    expect(chat.page.locator(".user audio")).to_have_count(1)


def test_a_file_that_cannot_be_sent_is_refused_aloud(chat: ChatPage) -> None:
    files: Json = [
        {"name": "a.png", "mimeType": "image/png", "buffer": PICTURE},
        {"name": "a.zip", "mimeType": "application/zip", "buffer": b"PK\0\xff"},
        {"name": "a.md", "mimeType": "text/markdown", "buffer": b"# Notes"},
    ]
    chat.page.locator("#picker").set_input_files(files)
    expect(chat.warnings).to_contain_text("a.png: this model takes no pictures")
    expect(chat.warnings).to_contain_text("a.zip: it is not a picture, a sound or Unicode text")
    chat.page.locator("#model").select_option("media")
    chat.page.locator("#picker").set_input_files(files[0])
    expect(chat.page.locator("#files li")).to_have_count(2)
    chat.page.locator("#model").select_option("tiny")
    chat.say("Look")
    expect(chat.warnings).to_contain_text("Cannot send a.png")
    expect(chat.field).to_have_value("Look")
    chat.shoot("attachments")
    chat.button("Remove a.png").click()
    notes, _ = chat.ask("Look").request["messages"][0]["content"]
    assert "# Notes" in notes["text"]


def test_a_file_that_was_refused_or_is_for_another_model_does_not_end_the_chat(chat: ChatPage) -> None:
    chat.proxy.is_scripted = False
    chat.configure(max_tokens="2")
    chat.page.locator("#model").select_option("media")
    hand_over(chat, "drop", "memo.m4a", "audio/x-m4a", b"\0\0\0\x18ftypM4A ")
    expect(chat.warnings).to_contain_text("memo.m4a: its format cannot be read; convert it to WAV")
    for data, outcome in [(PICTURE[:200], "will not see that message"), (PICTURE, "media · ")]:
        hand_over(chat, "drop", "a.png", "image/png", data)
        expect(chat.page.locator("#files li")).to_have_count(1)
        chat.say("Look")
        expect(chat.last).to_contain_text(outcome)
        chat.reply()
    chat.page.locator("#model").select_option("tiny")
    chat.say("And you?")
    expect(chat.last).to_contain_text("tiny · ")
    expect(chat.reply()).to_contain_text("without 1 file that this model cannot take")
    expect(chat.last.locator(".fault")).to_have_count(0)
