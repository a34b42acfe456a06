// The worker: it obtains the model's files, and then gives the module turns while it has work.

import { obtain } from "./download.js";
import { KilnError, reasonOf } from "./errors.js";
import { heard, orders, report, reportProgress, totalSize, useFiles } from "./host.js";
import { hasRelaxedSimd, loadModule } from "./module.js";
import { type Failure, LOAD, type Order, type Report, type Settings } from "./protocol.js";
import { Entry } from "./store.js";
import { findAdapter } from "./webgpu.js";

let turn: () => number | Promise<number>;
let isWorking = false;

addEventListener("message", ({ data: order }: MessageEvent<Order>) => {
  if (order.kind !== "load") orders.push(order);
  const work = order.kind === "load" ? load(order.sources, order.settings) : takeTurns();
  work.catch((error) => report({ id: LOAD, kind: "fatal", value: explain(error) }));
});

async function load(sources: (string | File)[], settings: Settings): Promise<void> {
  const gpu = settings.device === "cpu" ? undefined : findAdapter();
  const [files, module] = await Promise.all([obtainAll(sources), loadModule(), gpu]);
  turn = module;
  useFiles(files);
  const facts = files.map(({ name, size }) => ({ name, size }));
  orders.push({ kind: "load", ...settings, files: facts, hasRelaxedSimd });
  await takeTurns();
  const outcome = heard.loaded as Report;
  if (outcome.kind !== "error") {
    const total = totalSize(files);
    reportProgress("load", total, total);
  } else {
    // What is damaged or no GGUF would otherwise stand in the way of the real file for good.
    for (const [index, file] of files.entries()) {
      const url = sources[index];
      if (typeof url !== "string") continue;
      const isDamaged = heard.damage?.startsWith(`${file.name} `);
      if (isDamaged || (await file.slice(0, 4).text()) !== "GGUF") {
        await Entry.use(url, (entry) => entry.remove());
      }
    }
  }
  report(outcome);
}

async function obtainAll(sources: (string | File)[]): Promise<File[]> {
  const files: File[] = [];
  for (const source of sources) {
    const before = totalSize(files);
    // The parts of a split model are about equal, so those to come are taken to be like this one.
    const left = sources.length - files.length;
    const onBytes = (loaded: number, total: number | undefined) =>
      reportProgress("download", before + loaded, total && before + left * total);
    files.push(typeof source === "string" ? await obtain(source, onBytes) : source);
  }
  return files;
}

async function takeTurns(): Promise<void> {
  if (isWorking) return;
  isWorking = true;
  while ((await turn()) || orders.length > 0) await nextTask();
  isWorking = false;
}

const { port1, port2 } = new MessageChannel();

/** Lets the page's messages in. A timer would take 4 ms, and far longer in a hidden tab. */
function nextTask(): Promise<unknown> {
  return new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  });
}

/** After a trap, the module's memory is in no state to go on. */
function explain(error: unknown): Failure {
  if (error instanceof KilnError) return { code: error.code, message: error.message };
  const reason = heard.panic?.replaceAll("\n", " ") ?? reasonOf(error);
  // Rust aborts without a panic only when an allocation fails.
  if (!heard.panic && reason.includes("unreachable")) {
    const remedy = "load a smaller model, or one with a smaller `context`";
    return { code: "device", message: `WebAssembly's memory is full; ${remedy}` };
  }
  if (/call stack|recursion/.test(reason)) {
    const remedy = "simplify it, and load the model again";
    return { code: "input", message: `a template or a schema is nested too deeply; ${remedy}` };
  }
  const remedy = "report it, and load the model again";
  return { code: "device", message: `Kiln met a fault of its own (${reason}); ${remedy}` };
}
