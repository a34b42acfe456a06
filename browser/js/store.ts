// The models that the site keeps, in its origin private file system (OPFS).
//
// Layout 1 is a folder `kiln-llm`, in which the SHA-256 of a URL, in hex, names up to three files:
// `.json` for its record, `.part` while it is downloaded, and `.gguf` once it is whole.

import { KilnError, reasonOf } from "./errors.js";

const FOLDER = "kiln-llm";

export interface DownloadRecord {
  url: string;
  /** The whole file's size, and its ETag and date, as far as the server has shown them. */
  size?: number;
  version?: string;
}

/** A file that `load` has downloaded, wholly or in part. */
export interface StoredModel {
  url: string;
  /** The bytes that it takes. */
  size: number;
  complete: boolean;
}

/** @internal */
export class Entry {
  private constructor(
    readonly folder: FileSystemDirectoryHandle,
    readonly key: string,
  ) {}

  /** Runs `work` once no other tab or worker is using the entry. */
  static async use<T>(url: string, work: (entry: Entry) => Promise<T>): Promise<T> {
    const folder = await openFolder();
    const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(url));
    const hex = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0"));
    const entry = new Entry(folder, hex.join(""));
    return navigator.locks.request(`${FOLDER}/${entry.key}`, () => work(entry));
  }

  static async all(): Promise<Entry[]> {
    const [folder, entries] = [await openFolder(), []] as [FileSystemDirectoryHandle, Entry[]];
    for await (const name of folder.keys()) {
      if (name.endsWith(".json")) entries.push(new Entry(folder, name.slice(0, -".json".length)));
    }
    return entries;
  }

  create(extension: string): Promise<FileSystemFileHandle> {
    return this.folder.getFileHandle(`${this.key}.${extension}`, { create: true });
  }

  async file(extension: string): Promise<File | undefined> {
    const handle = this.folder.getFileHandle(`${this.key}.${extension}`);
    return handle.then((found) => found.getFile()).catch(ignoreMissing);
  }

  /** A record that was cut off in the writing counts as none, and the download starts again. */
  async record(): Promise<DownloadRecord | undefined> {
    const file = await this.file("json");
    return file && new Response(file).json().catch(() => undefined);
  }

  async remove(): Promise<void> {
    for (const extension of ["gguf", "part", "json"]) {
      await this.folder.removeEntry(`${this.key}.${extension}`).catch(ignoreMissing);
    }
  }
}

function ignoreMissing(error: unknown): undefined {
  if (!(error instanceof DOMException && error.name === "NotFoundError")) throw error;
}

async function openFolder(): Promise<FileSystemDirectoryHandle> {
  try {
    if (!isSecureContext) throw new Error("the page is not served over HTTPS");
    const root = await navigator.storage.getDirectory();
    return await root.getDirectoryHandle(FOLDER, { create: true });
  } catch (error) {
    const remedy = "fetch the model yourself, and give it as a Blob";
    throw new KilnError("io", `this page cannot store files (${reasonOf(error)}); ${remedy}`);
  }
}

/** @internal The URLs of all the parts of a split model, or else just `url`. */
export function partsOf(url: string | URL): string[] {
  const base = typeof document === "undefined" ? location.href : document.baseURI;
  const whole = URL.parse(url, base);
  if (!whole) throw new KilnError("input", `${url} is not a URL; give that of a GGUF file`);
  // Such a URL is new on every visit, so each would leave another copy in the store.
  if (["blob:", "data:"].includes(whole.protocol)) {
    throw new KilnError("input", `a ${whole.protocol} URL is not stored; give the Blob itself`);
  }
  whole.hash = "";
  const [, stem, count] = whole.pathname.match(/^(.*)-\d{5}-of-(0\d{4})\.gguf$/) ?? [];
  if (!Number(count)) return [whole.href];
  return Array.from({ length: Number(count) }, (_, index) => {
    whole.pathname = `${stem}-${String(index + 1).padStart(5, "0")}-of-${count}.gguf`;
    return whole.href;
  });
}

/** Lists the files that this site has downloaded. */
export function storedModels(): Promise<StoredModel[]> {
  return explainingFaults(async () => {
    const models: StoredModel[] = [];
    for (const entry of await Entry.all()) {
      const [record, whole] = [await entry.record(), await entry.file("gguf")];
      const size = (whole ?? (await entry.file("part")))?.size ?? 0;
      if (record) models.push({ url: record.url, size, complete: whole !== undefined });
    }
    return models.sort((a, b) => a.url.localeCompare(b.url));
  });
}

/** Removes what `load(url)` has stored, if anything. A model that is loaded goes on working. */
export function removeStoredModel(url: string | URL): Promise<void> {
  return explainingFaults(async () => {
    for (const part of partsOf(url)) await Entry.use(part, (entry) => entry.remove());
  });
}

function explainingFaults<T>(work: () => Promise<T>): Promise<T> {
  return work().catch((error) => {
    if (error instanceof KilnError) throw error;
    throw new KilnError("io", `the site's storage failed (${reasonOf(error)}); try again`);
  });
}
