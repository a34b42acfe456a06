"""The package gives the right numbers and the right text, on each device and in each kind of browser."""

import json
import math
import os
import re
import subprocess
from contextlib import closing
from itertools import product

import pytest
from browser_site import Site
from support import ANSWER, CITIES, CITY, DATA, QUESTION, ROOT, reference

# These have a view of a tensor, experts, a sliding window and a recurrent state between them.
SAMPLE = ["zoo/phi3-shortrope", "zoo/gpt-oss", "zoo/qwen3next", "formats/q4_k", "formats/iq2_xs"]
# SwiftShader takes most of a minute to compile a model's kernels, so by default WebGPU gets one model.
EVERY_MODEL = os.environ.get("KILN_TEST_EVERY_MODEL") == "1"
ENTRIES = {
    f"{folder}/{entry['name']}": entry
    for folder in ["zoo", "frontier", "formats"]
    for entry in json.loads((DATA / folder / "manifest.json").read_text())["models"]
    if entry["expected"].endswith(".logits.npy")
}
CASES = product(["cpu", "gpu"], ENTRIES) if EVERY_MODEL else product(["cpu"], SAMPLE)

# Scoring a prompt feeds a token at a time, and so decodes. Without that, it is one prefill.
SCORES = """async ([url, device, prompt]) => {
  window.model = await kiln.load(url, { device });
  const params = { prompt, max_tokens: 1, logprobs: 5, cache_prompt: false, ignore_eos: true };
  const prefilled = await model.completions.create(params);
  const decoded = await model.completions.create({ ...params, echo: true });
  return [model.device, prefilled.choices[0].logprobs, decoded.choices[0].logprobs];
}"""
ASK = """async ([url, options, messages]) => {
  window.model = await kiln.load(url, options);
  return [model.device, await answer(model, messages)];
}"""


def log_softmax(row):
    total = max(row) + math.log(sum(math.exp(x - max(row)) for x in row))
    return [x - total for x in row]


def check_scores(page, hub, device, name):
    entry, folder = ENTRIES[name], name.partition("/")[0]
    tokens, logits = entry["tokens"], reference(DATA / folder / entry["expected"])
    width = len(logits) // len(tokens)
    rows = [log_softmax(logits[at : at + width]) for at in range(0, len(logits), width)]
    url = hub.offer(DATA / folder / entry["gguf"])
    used, prefilled, decoded = page.evaluate(SCORES, [url, device, tokens])

    # The logits may stray as far as gives three times llama.cpp's KL divergence, which is half their
    # variance. One number may be five standard deviations off.
    deviation = math.sqrt(2 * max(5e-5, 3 * entry["mean_kl"]))

    def close(expected):
        return pytest.approx(expected, abs=5 * deviation)

    assert max(prefilled["top_logprobs"][0].values()) == close(max(rows[-1]))
    assert [max(top.values()) for top in decoded["top_logprobs"][1:]] == close(list(map(max, rows)))
    assert decoded["token_logprobs"][1:-1] == close([row[t] for row, t in zip(rows, tokens[1:])])
    return used


@pytest.mark.parametrize(("device", "name"), list(CASES))
def test_a_model_of_the_zoo_gives_the_scores_of_transformers(page, hub, device, name):
    used = check_scores(page, hub, device, name)
    assert re.match("CPU .relaxed-simd" if device == "cpu" else ".* on webgpu", used)


def test_webgpu_gives_those_scores_until_it_is_lost_and_then_an_error(page, hub):
    assert check_scores(page, hub, "gpu", "zoo/qwen3").endswith("on webgpu")
    ask = "failure(model.completions.create({ prompt: 'a', ignore_eos: true, n: 128 }))"
    page.evaluate(f"void (window.running = {ask})")
    page.context.browser.new_browser_cdp_session().send("Browser.crashGpuProcess")
    for error in page.evaluate(f"async () => [await running, await {ask}]"):
        assert error["code"] == "device", error
        assert "stopped working" in error["message"] and "load the model again" in error["message"]


def test_a_browser_without_jspi_and_relaxed_simd_runs_on_the_cpu(page, site, hub, project, tmp_path):
    """The worker starts by taking both away, and refuses a module that still has relaxed functions."""
    [worker] = (project / "dist" / "assets").glob("worker-*.js")
    listing = (project / "node_modules" / "kiln-llm" / "dist" / "relaxed.js").read_text()
    older = f"""{{
      delete WebAssembly.Suspending; delete WebAssembly.promising; delete WebAssembly.instantiateStreaming;
      WebAssembly.validate = () => false;
      const instantiate = WebAssembly.instantiate, bodies = {listing.removeprefix("export default")}
      WebAssembly.instantiate = (module, imports) => {{
        const isBlank = ([start, end]) => !new Uint8Array(module, start, end - start).some(Boolean);
        if (bodies.length === 0 || !bodies.every(isBlank)) throw new Error("it has relaxed SIMD");
        return instantiate(module, imports);
      }};
    }}"""
    (tmp_path / "worker.js").write_text(older + worker.read_text())
    site.offer(tmp_path / "worker.js", f"assets/{worker.name}")
    for name in ["formats/q8_0", "formats/q6_k", "formats/iq4_nl"]:
        assert check_scores(page, hub, "auto", name).startswith("CPU (simd128")
    error = page.evaluate("url => failure(kiln.load(url, {device: 'gpu'}))", f"{hub.url}/q8_0.gguf")
    assert error["code"] == "device" and "WebGPU and JSPI" in error["message"]


def test_firefox_downloads_and_runs_a_model(open_page, hub):
    check_scores(open_page(["firefox"]), hub, "auto", "formats/q4_0")


@pytest.mark.parametrize("choice", ["auto", "gpu"] if EVERY_MODEL else ["auto"])
def test_a_real_model_answers_and_again_offline(open_page, project, real_model, choice):
    with closing(Site(project / "dist")) as site:
        page, url = open_page(url=site.url), site.offer(real_model)
        page.evaluate("navigator.serviceWorker.register('/offline.js').then(() => {})")
        page.wait_for_function("navigator.serviceWorker.controller")
        page.reload()
        device, text = page.evaluate(ASK, [url, {"device": choice}, QUESTION])
        # The browser's adapter is an emulated one, which "auto" passes over.
        assert device.startswith("CPU") == (choice == "auto") and text == ANSWER
    page.reload()
    assert page.evaluate(ASK, [url, {"device": choice}, QUESTION]) == [device, ANSWER]

    def create(**params):
        params = {"messages": QUESTION, "temperature": 0, "max_tokens": 40, **params}
        return page.evaluate("params => model.chat.completions.create(params)", params)

    reply = create(response_format={"type": "json_schema", "json_schema": {"schema": CITY}})
    assert json.loads(reply["choices"][0]["message"]["content"]) in CITIES
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 30


def test_the_types_fit_a_user_s_code(project):
    tsc = ROOT / "target" / "node" / "node_modules" / ".bin" / "tsc"
    subprocess.run([tsc, "--noEmit", "--strict", "main.ts"], cwd=project, check=True)
