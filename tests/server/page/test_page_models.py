"""Finding, downloading and deleting models, and starting the browser."""

from collections.abc import Callable
from pathlib import Path

from chat_page import ChatPage, in_both_browsers
from mock_hub import REPO, Hub
from mock_registry import Registry
from playwright.sync_api import expect
from serving import Server, wait_until
from support import TINY, serve

MODEL = f"{REPO}:Q8_0"


@in_both_browsers
def test_the_page_leads_from_no_model_to_a_chat(
    open_page: Callable[..., ChatPage], browser_name: str, tmp_path: Path
) -> None:
    with Hub(TINY.read_bytes()) as hub:
        env = {"KILN_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        with serve(flags="--allow-pull --allow-manage -n 2 -t 1 --temp 0", env=env) as server:
            chat = open_page(server.url)
            page = chat.page
            chat.shoot("first-run")
            chat.button("Get a model").click()
            page.get_by_label("Find a model").fill("broken")
            page.keyboard.press("Enter")
            expect(page.locator("#results")).to_contain_text("404 Not Found and no list")
            page.get_by_label("Find a model").fill("tiny & small")
            chat.button("Search").click()
            page.get_by_text(REPO).click()
            assert (hub.searches[0]["search"], hub.searches[0]["filter"]) == (
                ["tiny & small"],
                ["gguf"],
            )
            size = f"{len(hub.model) / 1000:.3g} kB"
            expect(page.locator("#results li small")).to_have_text(
                [f"{size} · Fits in memory", "200 TB · Too large for the free memory"]
            )

            chat.button(f"Download {MODEL}").click()
            downloads = page.locator("#downloads")
            expect(downloads.locator("progress")).to_have_js_property("value", len(hub.model) // 2)
            chat.shoot("download")
            chat.reload()
            chat.button("Models").click()
            chat.button(f"Cancel {MODEL}").click()
            expect(downloads).to_be_empty()
            hub.may_go_on.set()
            assert hub.was_left.wait(60) and server.ok("/v1/models")["data"] == []

            page.get_by_label("Find a model").fill(REPO)
            chat.button("Search").click()
            chat.button(f"Download {MODEL}").click()
            chat.button(f"Chat with {MODEL}").click()
            assert hub.offsets == [0, len(hub.model) // 2 + 1]
            chat.say("Hello")
            expect(chat.reply()).to_contain_text(f"{MODEL} · ")

            chat.button("Models").click()
            expect(page.locator("#installed")).to_contain_text("loaded on CPU")
            if browser_name == "chromium":
                chat.check_accessibility()
            chat.shoot("models")
            page.once("dialog", lambda dialog: dialog.accept())
            chat.button(f"Delete {MODEL}").click()
            expect(page.locator("#installed")).to_be_empty()
            assert list(tmp_path.rglob("*.gguf")) == []


def test_a_name_of_ollamas_is_sized_and_downloaded(
    open_page: Callable[..., ChatPage], tmp_path: Path
) -> None:
    with Registry() as registry:
        registry.publish("library/tiny:1b", [registry.layer("model", TINY.read_bytes())])
        env = {"KILN_HOME": str(tmp_path), "OLLAMA_REGISTRY": f"http://{registry.host}"}
        with serve(flags="--allow-pull", env=env) as server:
            chat = open_page(server.url)
            chat.say("Hello")
            query, results = (
                chat.page.get_by_label("Find a model"),
                chat.page.locator("#results li"),
            )
            query.fill("nothing:1b")
            query.press("Enter")
            expect(results).to_contain_text("nothing:1b")
            query.fill("tiny:1b")
            query.press("Enter")
            expect(results).to_contain_text("kB · Fits in memory")
            chat.button("Download tiny:1b").click()
            expect(chat.button("Chat with tiny:1b")).to_be_visible()
            expect(chat.button("Delete tiny:1b")).to_have_count(0)
            expect(chat.field).to_have_value("Hello")


def test_the_pages_routes_follow_the_guards(small: Server, trap: str, tmp_path: Path) -> None:
    body = {"query": "a", "model": "a/b", "texts": []}
    reaching = ["/page/search", "/page/files", "/page/downloads"]
    for path in reaching:
        refusal = small.call(f"/kiln{path}", body)
        assert refusal.status == 403 and "--allow-pull" in refusal.text
    assert small.call("/kiln/page/markdown", {"texts": ["a" * 2**20, "a"]}).status == 400
    env = {"KILN_HOME": str(tmp_path), "HF_ENDPOINT": trap}
    with serve(flags="--allow-pull --api-key secret", env=env) as server:
        key = {"Authorization": "Bearer secret"}
        assert (
            server.call("/page/library").status == server.call("/page/markdown", body).status == 401
        )
        for path in reaching:
            assert server.call(path, body).status == 401
            assert server.call(path, body, {**key, "Origin": "http://localhost:5173"}).status == 403
        elsewhere = {"model": f"{trap.removeprefix('http://')}/library/tiny"}
        assert server.call("/page/files", elsewhere, key).status == 400


def test_open_starts_the_browser_at_the_page(tmp_path: Path) -> None:
    program, record = tmp_path / "browser", tmp_path / "url"
    program.write_text(f'#!/bin/sh\nprintf %s "$1" > "{record}"\n')
    program.chmod(0o755)
    with serve(TINY, flags="--open --api-prefix /a", env={"BROWSER": str(program)}) as server:
        wait_until(lambda: record.exists() and record.read_text())
        assert record.read_text() == f"{server.url}/a/"
    with serve(TINY, flags="--open", env={"BROWSER": str(tmp_path / "none")}) as server:
        server.wait_for("cannot start .*none.*set BROWSER")
        assert server.call("/health").status == 200
