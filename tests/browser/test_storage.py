"""Downloads, the site's store, and files that a user picks."""

import base64
import json
import os
import shutil
from contextlib import closing

from browser_site import Site
from support import DATA, TINY

SIZE = TINY.stat().st_size
LOAD = """async (url) => {
  const progress = [];
  const onProgress = (it) => (progress.push(it), fetch(new URL("/cut", url)).catch(() => {}));
  (await kiln.load(url, { onProgress })).unload();
  return progress;
}"""
FAIL = f"url => failure(({LOAD})(url))"


def stored(page):
    return [tuple(it.values()) for it in page.evaluate("kiln.storedModels()")]


def test_a_download_resumes_by_itself_and_is_kept_until_it_is_removed(page, hub):
    url, hub.cuts = hub.offer(TINY), [100_000, 50_000]
    progress = page.evaluate(LOAD, url)
    assert 0 == hub.starts[0] < hub.starts[1] < hub.starts[2] <= 150_000
    assert {"phase": "download", "loaded": SIZE, "total": SIZE} in progress
    assert progress[-1] == {"phase": "load", "loaded": SIZE, "total": SIZE}
    assert stored(page) == [(url, SIZE, True)]
    assert {it["phase"] for it in page.evaluate(LOAD, url + "#again")} == {"load"}
    page.evaluate("url => kiln.removeStoredModel(url)", url)
    assert stored(page) == [] and len(hub.starts) == 3


def test_a_broken_download_is_an_error_and_a_file_that_changed_starts_again(page, hub, tmp_path):
    path = shutil.copy(DATA / "zoo" / "gemma.gguf", tmp_path / "model.gguf")
    url, hub.cuts = hub.offer(path), [200_000, 0, 0, 0]
    error = page.evaluate(FAIL, url + "?key=secret")
    assert error["code"] == "download" and "secret" not in error["message"]
    assert "broke off after" in error["message"] and "to resume" in error["message"]
    [(_, size, is_complete)] = stored(page)
    assert 0 < size <= 200_000 and not is_complete
    shutil.copy(TINY, path)
    os.utime(path, (0, 0))
    page.evaluate(LOAD, url + "?key=secret")
    assert hub.starts[-2:] == [size, 0] and stored(page)[0][1:] == (SIZE, True)


def test_a_server_without_ranges_and_two_tabs_at_once_give_one_whole_file(page, hub):
    url, hub.cuts, hub.has_ranges = hub.offer(TINY), [100_000], False
    page.evaluate(f"url => Promise.all([url, url].map({LOAD}))", url)
    assert hub.starts == [0, 0] and stored(page) == [(url, SIZE, True)]


def test_what_is_no_model_is_not_kept(page, site, hub, tmp_path):
    (tmp_path / "short.gguf").write_bytes(TINY.read_bytes()[:-100])
    for url, code, words in [
        (f"{hub.url}/absent.gguf", "download", "answered 404"),
        (f"{hub.url}/short.gguf", "model", "is truncated"),
        (f"{site.url}/index.html", "model", "is a web page"),
    ]:
        error = page.evaluate(FAIL, url)
        assert error["code"] == code and words in error["message"], error
    assert stored(page) == []


def test_only_the_damaged_part_of_a_split_model_is_dropped(page, hub, tmp_path):
    for path in (DATA / "split").glob("*.gguf"):
        data = path.read_bytes()
        (tmp_path / path.name).write_bytes(data[:-100] if "00002-of" in path.name else data)
    urls = [f"{hub.url}/llama-0000{part}-of-00003.gguf" for part in (1, 3)]
    assert "llama-00002-of-00003.gguf is truncated" in page.evaluate(FAIL, urls[0])["message"]
    assert [url for url, *_ in stored(page)] == urls


def test_a_full_quota_is_an_error_and_leaves_nothing(page, site, hub):
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": site.url, "quotaSize": SIZE // 2})
    error = page.evaluate(FAIL, hub.offer(TINY))
    assert error["code"] == "quota" and "no room for llama.gguf" in error["message"]
    assert stored(page) == []


def test_a_split_model_loads_from_one_url_or_from_its_files(page, hub):
    paths = sorted((DATA / "split").glob("*.gguf"))
    script = """async ([whole, ...urls]) => {
      const fetched = urls.map(async (url) => new File([await (await fetch(url)).blob()], url.split("/").pop()));
      const files = await Promise.all(fetched), texts = [];
      for (const source of [whole, urls[1], files.toReversed()]) {
        const model = await kiln.load(source);
        const reply = await model.completions.create({ prompt: "a", max_tokens: 9, temperature: 0 });
        texts.push(reply.choices[0].text);
      }
      const stranger = new File([], "other.gguf");
      return [texts, await failure(kiln.load(files[0])), await failure(kiln.load([...files, stranger]))];
    }"""
    texts, missing, stranger = page.evaluate(script, [hub.offer(path) for path in [TINY, *paths]])
    assert texts[0] and texts == texts[:1] * 3
    assert f"{paths[1].name} is missing" in missing["message"]
    assert "other.gguf is not a part" in stranger["message"]


def test_a_store_of_layout_1_opens(page):
    """The fixture has a part of a model and a whole one. A number is so many bytes of the tiny model."""
    files = json.loads((DATA / "page" / "opfs-1.json").read_text())
    plant = """async ([files, model]) => {
      const root = await navigator.storage.getDirectory();
      for (const [path, content] of Object.entries(files)) {
        const [folder, name] = path.split("/"), create = { create: true };
        const out = await (await (await root.getDirectoryHandle(folder, create)).getFileHandle(name, create)).createWritable();
        await out.write(typeof content === "string" ? content : Uint8Array.fromBase64(model).slice(0, content));
        await out.close();
      }
    }"""
    page.evaluate(plant, [files, base64.b64encode(TINY.read_bytes()).decode()])
    [(_, size, is_complete), (url, *whole)] = stored(page)
    assert 0 < size < SIZE and not is_complete and whole == [SIZE, True]
    assert page.evaluate(LOAD, url)


def test_the_example_chats_about_a_file_that_the_user_picks(open_page, project, real_model):
    with closing(Site(project / "node_modules" / "kiln-llm")) as site:
        page = open_page(url=f"{site.url}/example.html")
        page.get_by_label("Or a GGUF file").set_input_files(real_model)
        page.get_by_label("Message").fill("<b>What</b> is the capital of France?")
        page.get_by_role("button", name="Send").click()
        page.get_by_text("Paris").wait_for()
        page.get_by_role("button", name="Stop").click()
        assert page.locator(".user").inner_text().startswith("<b>What")
