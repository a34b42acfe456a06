"""Compares the npm package's speed with wllama's in one browser, on the page's own clock.

    scripts/build-npm && npm install --prefix FOLDER @wllama/wllama
    python3 benches/browser_speed.py FOLDER MODEL.gguf…

Prefill is a request for one token. Decode is what a longer reply to a short prompt takes beyond that.
Each counts with its best round, and a range is that of the ratios within each round.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from browser_site import PROGRAMS, Site, find_browser
from playwright.sync_api import sync_playwright
from versus import cells

PACKAGE = Path(__file__).resolve().parents[1] / "target" / "npm" / "package"
# A page needs these to share memory among threads.
ISOLATION = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
# On Linux, WebGPU has to be asked for. Firefox then takes any Vulkan driver, even lavapipe.
CHROMIUM_FLAGS = ["--enable-unsafe-webgpu"]
FIREFOX_PREFERENCES: dict[str, str | float | bool] = {"dom.webgpu.enabled": True, "gfx.webgpu.ignore-blocklist": True}

LOAD = """async ([url, device, threads]) => {
  const file = await (await fetch(url)).blob(), seconds = [];
  const { load } = await import("/dist/index.js"), { Wllama, LoggerWithoutDebug } = await import("/wllama.js");
  let start = performance.now();
  const kiln = await load(file, { device, context: 1024 });
  seconds.push((performance.now() - start) / 1000);
  start = performance.now();
  const wllama = new Wllama({ default: "/wllama.wasm" }, { logger: LoggerWithoutDebug });
  await wllama.loadModel([file], { n_ctx: 1024, n_threads: threads, n_gpu_layers: device === "gpu" ? 999 : 0 });
  seconds.push((performance.now() - start) / 1000);
  window.engines = [(params) => kiln.completions.create(params), (params) => wllama.createCompletion(params)];
  return seconds;
}"""
# Random words are neither cached nor easy to guess from the prompt.
ROUND = """async ([engine, words, tokens]) => {
  const common = "the of and to in is that it for on with as at by from this be or an".split(" ");
  const time = async (words, max_tokens) => {
    const prompt = Array.from({ length: words }, () => common[Math.floor(Math.random() * common.length)]).join(" ");
    const start = performance.now();
    const { usage } = await engines[engine]({ prompt, max_tokens, ignore_eos: true, cache_prompt: false, temperature: 1 });
    return { ...usage, seconds: (performance.now() - start) / 1000 };
  };
  const [long, short, reply] = [await time(words, 1), await time(1, 1), await time(1, tokens + 1)];
  return [long.prompt_tokens / long.seconds, (reply.completion_tokens - 1) / (reply.seconds - short.seconds)];
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where wllama is installed")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--browser", choices=PROGRAMS, default="chromium")
    parser.add_argument("-p", type=int, default=128, help="words in the prompt")
    parser.add_argument("-n", type=int, default=32, help="generated tokens")
    parser.add_argument("-t", type=int, default=1, help="wllama's threads")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()

    with closing(Site(PACKAGE)) as site, tempfile.TemporaryDirectory() as profile, sync_playwright() as playwright:
        wllama = args.folder / "node_modules" / "@wllama" / "wllama" / "esm"
        site.offer(wllama / "index.js", "wllama.js")
        site.offer(wllama / "wasm" / "wllama.wasm")
        site.headers = ISOLATION if args.t > 1 else {}
        path = find_browser(args.browser)
        if args.browser == "chromium":
            browser = playwright.chromium.launch_persistent_context(profile, executable_path=path, args=CHROMIUM_FLAGS)
        else:
            browser = playwright.firefox.launch_persistent_context(
                profile, executable_path=path, channel="moz-firefox", firefox_user_prefs=FIREFOX_PREFERENCES
            )
        print("| Model | Test | Kiln | wllama | Ratio | Range |\n|---|---|---|---|---|---|")
        for model in args.models:
            with browser.new_page() as page:
                page.goto(f"{site.url}/example.html")
                ours, theirs = page.evaluate(LOAD, [site.offer(model), args.device, args.t])
                print(f"| {model.stem} | Seconds to load | {ours:.1f} | {theirs:.1f} | | |")
                rounds = [
                    [page.evaluate(ROUND, [engine, args.p, args.n]) for engine in range(2)]
                    for _ in range(args.rounds)
                ]
            for index, test in enumerate(["Prefill", "Decode"]):
                pairs = [(own[index], other[index]) for own, other in rounds]
                print(f"| {model.stem} | {test} | {cells(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
