"""Talking to a model: replies, the context, the settings and the key."""

import json
from collections.abc import Callable

from chat_page import PHONE, ChatPage, in_both_browsers
from playwright.sync_api import Route, expect
from serving import Server
from support import ANSWER, DATA, QUESTION, TINY, serve


def add_to_requests(chat: ChatPage, **fields: object) -> None:
    def forward(route: Route) -> None:
        route.continue_(post_data=json.dumps({**(route.request.post_data_json or {}), **fields}))

    chat.page.route("**/chat/completions", forward)


@in_both_browsers
def test_a_chat_is_streamed_measured_and_kept(
    open_page: Callable[..., ChatPage], real: Server
) -> None:
    chat = open_page(real.url)
    expect(chat.meter).to_have_text("0 of 2,048 tokens")
    chat.configure(max_tokens="7")
    chat.say(QUESTION[0]["content"])
    expect(chat.reply()).to_contain_text(ANSWER)
    for part in ["smol · 7 tokens", "tokens/s", "cut off at the token limit"]:
        expect(chat.last.locator(".speed")).to_contain_text(part)
    expect(chat.meter).to_have_text("44 of 2,048 tokens")
    chat.reload()
    expect(chat.reply()).to_contain_text(ANSWER)


def test_escape_stops_the_server_too(open_page: Callable[..., ChatPage], real: Server) -> None:
    chat = open_page(real.url)
    cancelled = real.metric("kiln_requests_cancelled_total")
    add_to_requests(chat, ignore_eos=True)
    chat.say(QUESTION[0]["content"])
    expect(chat.last).to_contain_text("Paris")
    chat.page.keyboard.press("Escape")
    expect(chat.reply()).to_contain_text("stopped")
    real.wait_until_idle()
    assert real.metric("kiln_requests_cancelled_total") == cancelled + 1


def test_settings_survive_escape_and_reach_the_server(chat: ChatPage) -> None:
    chat.configure(key="mine", seed="3")
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.button("Reset").click()
    expect(chat.page.get_by_label("API key")).to_have_value("mine")
    chat.page.get_by_label("Temperature").fill("0.5")
    chat.page.keyboard.press("Escape")
    chat.reload()
    chat.exchange("One", "First")
    body = chat.ask("Two").request
    said = [(it["role"], it["content"]) for it in body["messages"]]
    assert said == [
        ("system", "Be brief."),
        ("user", "One"),
        ("assistant", "First"),
        ("user", "Two"),
    ]
    assert body["temperature"] == 0.5 and "seed" not in body


def test_retry_and_edit_keep_what_they_replace_and_the_focus(chat: ChatPage) -> None:
    chat.exchange("One", "First")
    # The name that answered is stored, and not the one that was asked for.
    assert chat.proxy.requests[0]["model"] == "tiny"
    expect(chat.last.locator(".speed")).to_have_text("scripted")
    chat.button("Retry").click()
    expect(chat.field).to_be_focused()
    chat.proxy.next_reply().end("Second")
    expect(chat.reply().locator(".versions")).to_have_text("2 / 2")
    chat.button("Edit").click()
    chat.button("Cancel").click()
    expect(chat.button("Edit")).to_be_focused()
    chat.page.keyboard.press("Enter")
    chat.page.get_by_label("Edit the message").fill("Two")
    chat.page.keyboard.press("Enter")
    expect(chat.field).to_be_focused()
    chat.proxy.next_reply().write("Third")
    expect(chat.contents).to_have_text(["Two", "Third"])
    chat.button("Stop").click()
    expect(chat.field).to_be_focused()
    chat.button("Previous version").click()
    expect(chat.contents).to_have_text(["One", "Second"])
    expect(chat.page.locator(".user").get_by_label("Previous version")).to_be_focused()
    chat.page.keyboard.press("Control+Shift+O")
    expect(chat.contents).to_have_count(0)
    chat.row_button("One", "Delete").click()
    expect(chat.field).to_be_focused()
    chat.button("Undo").click()
    expect(chat.field).to_be_focused()


def test_a_paste_that_is_too_long_does_not_end_the_chat(chat: ChatPage) -> None:
    chat.proxy.is_scripted = False
    chat.configure(max_tokens="2")
    chat.field.fill("word " * 1000)
    expect(chat.meter).to_have_text("About 1,250 of 512 tokens")
    chat.field.press("Enter")
    fault = chat.reply().locator(".fault")
    expect(fault).to_contain_text("the model's context holds 512")
    expect(fault).not_to_contain_text("-c")
    expect(fault.get_by_role("button")).to_have_text(["Shorten the message", "Start a new chat"])
    expect(chat.meter).to_have_class("full")
    chat.say("Hello")
    expect(chat.reply()).to_contain_text("tokens/s")
    assert [it["content"] for it in chat.proxy.requests[-1]["messages"]] == ["Hello"]
    expect(chat.meter).not_to_have_class("full")
    chat.button("Shorten the message").click()
    expect(chat.page.get_by_label("Edit the message")).to_be_focused()


def test_a_full_context_is_told_apart_and_can_be_halved(chat: ChatPage) -> None:
    chat.exchange("One", "First")
    chat.proxy.is_scripted = False
    add_to_requests(chat, ignore_eos=True)
    chat.say("Two")
    expect(chat.reply().locator(".fault")).to_contain_text("context is full")
    expect(chat.last).not_to_contain_text("token limit")
    expect(chat.meter).to_have_text("512 of 512 tokens")
    chat.page.unroute("**/chat/completions")
    chat.proxy.is_scripted = True
    chat.button("Retry without the older half").click()
    chat.proxy.next_reply().end("Second")
    expect(chat.reply()).to_contain_text("without the first 2 messages")
    messages = chat.ask("Three").request["messages"]
    assert [it["content"] for it in messages] == ["Two", "Second", "Three"]


def test_reasoning_streams_and_a_frozen_server_is_noticed(chat: ChatPage) -> None:
    chat.page.clock.install()
    stream = chat.ask("One").write(reasoning_content="Let me")
    thoughts = chat.last.locator(".reasoning .markdown")
    expect(thoughts).to_have_text("Let me")
    expect(thoughts).to_be_hidden()
    chat.page.get_by_text("Reasoning…").click()
    stream.write(reasoning_content=" *see*")
    expect(thoughts.locator("em")).to_be_visible()
    chat.page.clock.fast_forward(16_000)
    expect(chat.last.get_by_role("alert")).to_contain_text("may have frozen")
    stream.end("Done")
    expect(chat.reply().locator("summary")).to_have_text("Reasoning")
    expect(chat.last.get_by_role("alert")).to_have_count(0)
    expect(thoughts).to_be_visible()


def test_a_real_models_reasoning_is_folded(
    open_page: Callable[..., ChatPage], thinker: Server
) -> None:
    chat = open_page(thinker.url)
    chat.say(QUESTION[0]["content"])
    thoughts = chat.reply().locator(".reasoning .markdown")
    expect(thoughts).to_contain_text("Paris")
    expect(thoughts).to_be_hidden()


def test_the_thread_follows_while_the_draft_grows(chat: ChatPage) -> None:
    stream = chat.ask("One").write("line\n\n" * 60 + "first end\n\n")
    expect(chat.page.get_by_text("first end")).to_be_in_viewport()
    chat.field.fill("draft\n" * 12)
    stream.write("line\n\n" * 30 + "second end\n\n")
    expect(chat.page.get_by_text("second end")).to_be_in_viewport()
    chat.page.locator("#scroller").evaluate(
        "it => new Promise((done) => { it.onscroll = () => done(); it.scrollTop = 0; })"
    )
    stream.end("third end")
    expect(chat.reply().locator("p").last).to_have_text("third end")
    expect(chat.page.locator(".user")).to_be_in_viewport()


def test_a_phone_is_asked_for_the_key_and_offered_the_models(
    open_page: Callable[..., ChatPage],
) -> None:
    models = [TINY, DATA / "zoo" / "bert.gguf", TINY]
    with serve(*models, flags="--alias one,bert,two --api-key secret -n 2 --temp 0") as server:
        chat = open_page(server.url, **PHONE)
        key, fault = chat.page.get_by_label("API key"), chat.page.locator("dialog #key-fault")
        expect(key).to_be_focused()
        expect(fault).to_have_text("This server needs an API key.")
        for wrong in ["guess", "ключ"]:
            key.fill(wrong)
            key.press("Enter")
            expect(fault).to_have_text("The API key is wrong.")
            expect(fault).to_be_in_viewport()
        chat.shoot("phone-key")
        key.fill("secret")
        key.press("Enter")
        expect(key).to_be_hidden()
        expect(chat.page.locator("#model option")).to_have_text(["one", "two"])
        chat.page.locator("#model").select_option("two")
        chat.field.fill("Hello")
        chat.button("Send").click()
        expect(chat.reply()).to_contain_text("two · ")
        assert "loaded one" not in server.log_with("loaded two")
