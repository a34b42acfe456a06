// The server. Paths are relative, for a proxy's sake.

import { settings } from "./settings.js";

/**
 * @typedef {object} Chunk
 * @property {string} [model]
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason: string | null}[]} choices
 * @property {{prompt_tokens: number, completion_tokens: number}} [usage]
 * @property {{predicted_n: number, predicted_per_second: number}} [timings]
 * @property {{processed: number, total: number}} [prompt_progress]
 */

/** @typedef {{id: string, meta: {capabilities: string[], n_ctx: number, size: number}}} Model */
/** @typedef {{name: string, total: number, completed: number, has_ended: boolean, error: string | null}} Download */
/** @typedef {{name: string, size: number, fit: "gpu" | "split" | "memory" | "none" | "unknown"}} RemoteFile */
/** @typedef {string | [name: string, attributes: Record<string, string>, children: Tree[]]} Tree */

/**
 * @typedef {object} Library
 * @property {boolean} may_pull
 * @property {boolean} may_manage
 * @property {boolean} serves_store
 * @property {{name: string, device: string, memory: number}[]} loaded
 * @property {Download[]} downloads
 */

/** A healthy server answers a small request, or pings a stream, well within this time. */
export const PATIENCE_MS = 15_000;
/** For what waits on the hub's retries, or on a model that is busy. */
const LONG_PATIENCE_MS = 180_000;

export class Refused extends Error {
  /** @param {number} status @param {string | {message?: string, code?: string} | undefined} error */
  constructor(status, error) {
    const { message, code } = typeof error === "string" ? { message: error } : (error ?? {});
    super(message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = code;
  }
}

/** @param {string} method @param {string} path @param {object | undefined} body @param {AbortSignal} signal */
async function call(method, path, body, signal) {
  const key = settings().key?.trim();
  // No header can hold such a key, and no server has one.
  if (key && /[^ -~]/.test(key)) throw new Refused(401, "The API key is wrong.");
  const headers = {
    "Content-Type": "application/json",
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  const options = { method, headers, signal, body: body && JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error(`The server ${signal.aborted ? "is not answering" : "cannot be reached"}.`);
  });
  if (response.ok) return response;
  throw new Refused(response.status, (await response.json().catch(() => undefined))?.error);
}

/** @param {string} method @param {string} path @param {object} [body] */
async function ask(method, path, body, patience = PATIENCE_MS) {
  const abort = new AbortController();
  const timer = setTimeout(() => abort.abort(), patience);
  try {
    return JSON.parse((await (await call(method, path, body, abort.signal)).text()) || "null");
  } finally {
    clearTimeout(timer);
  }
}

/** @returns {Promise<Model[]>} */
export async function models() {
  return (await ask("GET", "v1/models")).data;
}

/**
 * The sampler's settings. This does not load the model, and fails unless it is loaded.
 * @param {string} model
 * @returns {Promise<Record<string, unknown>>}
 */
export async function modelDefaults(model) {
  const props = await ask("GET", `props?autoload=false&model=${encodeURIComponent(model)}`);
  return props.default_generation_settings.params;
}

/** @param {string[]} texts @returns {Promise<Tree[][]>} */
export async function parseMarkdown(texts) {
  return (await ask("POST", "page/markdown", { texts })).trees;
}

/** @returns {Promise<Library>} */
export function library() {
  return ask("GET", "page/library");
}

/** @param {string} query @returns {Promise<{name: string, downloads: number | null}[]>} */
export async function searchHub(query) {
  return (await ask("POST", "page/search", { query }, LONG_PATIENCE_MS)).repositories;
}

/** @param {string} model @returns {Promise<RemoteFile[]>} */
export async function remoteFiles(model) {
  return (await ask("POST", "page/files", { model }, LONG_PATIENCE_MS)).files;
}

/** @param {string} model */
export function startDownload(model) {
  return ask("POST", "page/downloads", { model });
}

/** @param {string} model */
export function cancelDownload(model) {
  return ask("DELETE", "page/downloads", { model });
}

/** @param {string} model */
export function deleteModel(model) {
  return ask("DELETE", "api/delete", { model }, LONG_PATIENCE_MS);
}

/**
 * @param {object} request
 * @param {AbortSignal} signal
 * @param {() => void} onBytes Called whenever anything arrives, even a ping.
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* chat(request, signal, onBytes) {
  const extras = {
    stream: true,
    stream_options: { include_usage: true },
    timings_per_token: true,
    return_progress: true,
  };
  const { body } = await call("POST", "v1/chat/completions", { ...request, ...extras }, signal);
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new Error("The connection was lost before the reply ended.");
    onBytes();
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refused(200, chunk.error);
      yield chunk;
    }
  }
}
