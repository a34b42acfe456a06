// The server, through the same API that any client uses. Paths are relative, for a proxy's sake.

import { settings } from "./settings.js";

/**
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason: string | null}[]} choices
 * @property {{prompt_tokens: number, completion_tokens: number}} [usage]
 * @property {{predicted_n: number, predicted_per_second: number}} [timings]
 * @property {{processed: number, total: number}} [prompt_progress]
 */

export class Refused extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} path @param {RequestInit} options */
async function call(path, options = {}) {
  const key = settings().key?.trim();
  const headers = {
    "Content-Type": "application/json",
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => undefined);
  throw new Refused(
    response.status,
    body?.error?.message ?? `The server answered ${response.status}.`,
  );
}

/** The names of the models that can chat. */
export async function chatModels() {
  /** @type {{data: {id: string, meta?: {capabilities?: string[]}}[]}} */
  const { data } = await (await call("v1/models")).json();
  return data
    .filter((model) => model.meta?.capabilities?.includes("completion") ?? true)
    .map((model) => model.id);
}

/**
 * This does not load the model, and fails unless it is loaded.
 * @param {string} model
 * @returns {Promise<{n_ctx: number, params: Record<string, unknown>}>}
 */
export async function modelDefaults(model) {
  const response = await call(`props?autoload=false&model=${encodeURIComponent(model)}`);
  return (await response.json()).default_generation_settings;
}

/** @param {object} request @param {AbortSignal} signal @returns {AsyncGenerator<Chunk>} */
export async function* chat(request, signal) {
  const extras = {
    stream: true,
    stream_options: { include_usage: true },
    timings_per_token: true,
    return_progress: true,
  };
  const { body } = await call("v1/chat/completions", {
    method: "POST",
    body: JSON.stringify({ ...request, ...extras }),
    signal,
  });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new Error("The connection was lost before the reply ended.");
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
