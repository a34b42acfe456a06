// Downloads a file into the store, and resumes where an earlier try ended. It runs in the worker.

import { KilnError, reasonOf } from "./errors.js";
import { type DownloadRecord, Entry } from "./store.js";

/** The pauses after tries that got no further. After the last, the download fails. */
const RETRY_PAUSES_MS = [250, 1000, 3000];
const STALL_MS = 60_000;

type OnBytes = (loaded: number, total: number | undefined) => void;

/** A fault that another try may mend. */
class Interruption extends Error {}

/** Gives the stored file, without asking the server if that is whole. */
export function obtain(url: string, onBytes: OnBytes): Promise<File> {
  return Entry.use(url, async (entry) => {
    try {
      if (!(await entry.file("gguf"))) await download(url, entry, onBytes);
      return new File([(await entry.file("gguf")) as File], nameOf(url));
    } catch (error) {
      if (error instanceof KilnError) {
        if (!(await entry.file("part"))?.size) await entry.remove();
        throw error;
      }
      if (!(error instanceof DOMException && error.name === "QuotaExceededError")) {
        throw new KilnError("io", `cannot store ${nameOf(url)} (${reasonOf(error)}); try again`);
      }
      // What has come would only keep the site's storage full.
      await entry.remove();
      const remedy = "remove other models, free some disk space, or leave private browsing";
      throw new KilnError("quota", `this site's storage has no room for ${nameOf(url)}; ${remedy}`);
    }
  });
}

/** Messages show no more of a URL than this, since its query may hold a key. */
function nameOf(url: string): string {
  return new URL(url).pathname.split("/").findLast(Boolean) ?? "model";
}

async function download(url: string, entry: Entry, onBytes: OnBytes): Promise<void> {
  const part = await entry.create("part");
  const out = await part.createSyncAccessHandle();
  try {
    for (let [failures, furthest] = [0, out.getSize()]; ; failures++) {
      try {
        await fetchRest(url, entry, out, onBytes);
        break;
      } catch (error) {
        if (!(error instanceof Interruption)) throw error;
        if (out.getSize() > furthest) [failures, furthest] = [0, out.getSize()];
        const pause = RETRY_PAUSES_MS[failures];
        if (pause === undefined) throw brokenOff(url, out.getSize(), error);
        await new Promise((resolve) => setTimeout(resolve, pause));
      }
    }
    out.flush();
  } finally {
    out.close();
  }
  type Movable = { move(folder: FileSystemDirectoryHandle, name: string): Promise<void> };
  await (part as unknown as Movable).move(entry.folder, `${entry.key}.gguf`);
}

function brokenOff(url: string, bytes: number, { message }: Interruption): KilnError {
  const [what, remedy] =
    bytes > 0
      ? [`the download of ${nameOf(url)} broke off after ${bytes} bytes`, "load it again to resume"]
      : [`cannot download ${nameOf(url)}`, "check the connection, and that its server allows CORS"];
  return new KilnError("download", `${what} (${message}); ${remedy}`);
}

async function fetchRest(
  url: string,
  entry: Entry,
  out: FileSystemSyncAccessHandle,
  onBytes: OnBytes,
): Promise<void> {
  const known = await entry.record();
  // Only a file that the server can show to be unchanged is resumed. Its last byte is always asked
  // for, since a range cannot be empty.
  let at = known?.version && known.size ? Math.min(out.getSize(), known.size - 1) : 0;
  const controller = new AbortController();
  const attend = <T>(answer: Promise<T>): Promise<T> => {
    const timer = setTimeout(() => controller.abort(new Error("the server is silent")), STALL_MS);
    const interrupted = (error: unknown) => Promise.reject(new Interruption(reasonOf(error)));
    return answer.catch(interrupted).finally(() => clearTimeout(timer));
  };
  try {
    // `If-Range` would need a preflight, which many servers fail, so the versions are compared here.
    const headers: HeadersInit = at > 0 ? { Range: `bytes=${at}-` } : {};
    const { signal } = controller;
    const response = await attend(fetch(url, { headers, signal, cache: "no-store" }));
    const isRest = at > 0 && [206, 416].includes(response.status);
    if (!isRest) checkStatus(url, response.status);
    const record = recordOf(url, response, isRest ? at : 0);
    if (!isRest) {
      at = 0;
      out.truncate(0);
      await writeRecord(entry, record);
    } else if (record.version !== known?.version || record.size !== known?.size) {
      out.truncate(0);
      throw new Interruption("the file has changed");
    }
    for (const reader = response.body?.getReader(); reader; ) {
      const { value } = await attend(reader.read());
      if (!value) break;
      at += write(out, value, at);
      // A compressed body is longer than the length that it states.
      onBytes(at, at <= (record.size ?? 0) ? record.size : undefined);
    }
  } finally {
    controller.abort();
  }
}

function checkStatus(url: string, status: number): void {
  const fault = `the server answered ${status}`;
  if (status === 429 || status >= 500) throw new Interruption(fault);
  if (status !== 200) {
    const remedy = "check the URL, and that the file needs no login";
    throw new KilnError("download", `cannot download ${nameOf(url)} (${fault}); ${remedy}`);
  }
}

function recordOf(url: string, { headers }: Response, start: number): DownloadRecord {
  const length = Number(headers.get("Content-Length"));
  const version = [headers.get("ETag"), headers.get("Last-Modified")].filter(Boolean).join(" ");
  return { url, size: length ? start + length : undefined, version: version || undefined };
}

async function writeRecord(entry: Entry, record: DownloadRecord): Promise<void> {
  const out = await (await entry.create("json")).createSyncAccessHandle();
  try {
    out.truncate(0);
    write(out, new TextEncoder().encode(JSON.stringify(record)), 0);
    out.flush();
  } finally {
    out.close();
  }
}

/** A browser may show a full disk only by what a write returns. */
function write(out: FileSystemSyncAccessHandle, bytes: Uint8Array, at: number): number {
  if (out.write(bytes, { at }) !== bytes.length) throw new DOMException("", "QuotaExceededError");
  return bytes.length;
}
