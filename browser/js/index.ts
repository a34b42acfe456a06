// The package's whole API. What is exported here is promised for good.

import { Channel, type Inbox } from "./channel.js";
import { KilnError, reasonOf } from "./errors.js";
import type * as openai from "./openai.js";
import type { Settings } from "./protocol.js";
import { partsOf } from "./store.js";

export { type ErrorCode, KilnError } from "./errors.js";
export type * from "./openai.js";
export { removeStoredModel, type StoredModel, storedModels } from "./store.js";

export interface LoadProgress {
  /** A file that is stored already has no download. */
  phase: "download" | "load";
  /** Both are in bytes. A server need not tell the total. */
  loaded: number;
  total: number | undefined;
}

export interface LoadOptions {
  /** By default it is the GPU, unless the browser has none or only emulates one. */
  device?: "auto" | "gpu" | "cpu";
  /** The most tokens of a prompt and its reply. By default it is 4,096, or the model's own if less. */
  context?: number;
  /** The source of a Jinja template, in place of the model's own. */
  chatTemplate?: string;
  onProgress?: (progress: LoadProgress) => void;
  /** Gives the load up. What has been downloaded is kept for the next. */
  signal?: AbortSignal;
}

export interface RequestOptions {
  /** Stops the reply. The promise or the stream then throws the signal's reason. */
  signal?: AbortSignal;
}

/** Leaving the loop over a stream stops its reply. */
export interface Endpoint<Params, Reply, Chunk> {
  create(body: Params & { stream: true }, options?: RequestOptions): Promise<AsyncIterable<Chunk>>;
  create(body: Params & { stream?: false | null }, options?: RequestOptions): Promise<Reply>;
  create(body: Params, options?: RequestOptions): Promise<Reply | AsyncIterable<Chunk>>;
}

/** Requests that overlap run as one batch, and each reuses the prompts of earlier ones. */
export interface Model {
  readonly name: string;
  /** What it runs on, in words. */
  readonly device: string;
  readonly context: number;
  readonly chat: {
    readonly completions: Endpoint<
      openai.ChatCompletionParams,
      openai.ChatCompletion,
      openai.ChatCompletionChunk
    >;
  };
  readonly completions: Endpoint<openai.CompletionParams, openai.Completion, openai.Completion>;
  /** Frees its memory. Requests that are running fail. */
  unload(): void;
}

/** A URL, a file, or all the files of a split model. The URL of one part stands for them all. */
export type ModelSource = string | URL | Blob | Iterable<File>;

/** Loads a GGUF model in a worker of its own. One from a URL is stored, and never fetched again. */
export async function load(source: ModelSource, options?: LoadOptions): Promise<Model> {
  const { onProgress, signal, ...rest } = options ?? {};
  const [sources, settings] = [sourcesOf(source), settingsOf(rest)];
  const channel = new Channel();
  const unload = () => channel.close(invalid("the model was unloaded; load it again"));
  try {
    const inbox = channel.open(() => ({ kind: "load", sources, settings }), signal);
    for (;;) {
      const { kind, value } = await inbox.next();
      if (kind === "progress") onProgress?.(value as LoadProgress);
      if (kind === "done") {
        return {
          ...(value as Pick<Model, "name" | "device" | "context">),
          chat: { completions: endpoint(channel, "chat") },
          completions: endpoint(channel, "complete"),
          unload,
        };
      }
    }
  } catch (error) {
    unload();
    throw error;
  }
}

function invalid(message: string): KilnError {
  return new KilnError("input", message);
}

function refuseOthers(options: object, known: string): void {
  const [unknown] = Object.keys(options);
  if (unknown) throw invalid(`there is no option ${unknown}; use ${known}`);
}

function toJson(params: unknown): string {
  // These would become null, and so the field's default.
  const finite = (name: string, value: unknown) => {
    if (typeof value !== "number" || Number.isFinite(value)) return value;
    throw new Error(`${name} is ${value}`);
  };
  try {
    return JSON.stringify(params, finite) ?? "null";
  } catch (error) {
    throw invalid(`the request is not JSON (${reasonOf(error)}); give plain values`);
  }
}

function sourcesOf(source: ModelSource): (string | File)[] {
  if (typeof source === "string" || source instanceof URL) return partsOf(source);
  if (source instanceof Blob)
    return [source instanceof File ? source : new File([source], "model")];
  const files = Array.from(source ?? []);
  if (files.length > 0 && files.every((file) => file instanceof File)) return files;
  throw invalid("there is no model to load; give a URL, a File, or the Files of a split model");
}

function settingsOf(options: Omit<LoadOptions, "onProgress" | "signal">): Settings {
  const { device = "auto", context, chatTemplate, ...rest } = options;
  refuseOthers(rest, "device, context, chatTemplate, onProgress or signal");
  if (!["auto", "gpu", "cpu"].includes(device)) {
    throw invalid(`device cannot be ${device}; use "auto", "gpu" or "cpu"`);
  }
  if (context !== undefined && !(Number.isInteger(context) && context > 1 && context < 2 ** 31)) {
    throw invalid(`context cannot be ${context}; use a number of tokens, such as 4096`);
  }
  if (chatTemplate !== undefined && typeof chatTemplate !== "string") {
    throw invalid("chatTemplate is not a string; give the template's source");
  }
  return { device, context, chatTemplate: chatTemplate?.toWellFormed() };
}

function endpoint<Params, Reply, Chunk>(channel: Channel, kind: "chat" | "complete") {
  const create = async (params: Params, options?: RequestOptions) => {
    const { signal, ...rest } = options ?? {};
    refuseOthers(rest, "signal");
    const body = toJson(params);
    const inbox = channel.open((id) => ({ kind, id, body }), signal);
    const first = await inbox.next();
    return first.kind === "done" ? first.value : chunksOf(inbox);
  };
  return { create } as Endpoint<Params, Reply, Chunk>;
}

async function* chunksOf(inbox: Inbox): AsyncGenerator<unknown> {
  try {
    for (let report = await inbox.next(); report.kind === "chunk"; report = await inbox.next()) {
      yield report.value;
    }
  } finally {
    inbox.close();
  }
}
