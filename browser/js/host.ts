// The functions that the module imports: see src/host.rs.

import { reasonOf } from "./errors.js";
import { LOAD, type Report } from "./protocol.js";

const PROGRESS_INTERVAL_MS = 50;

/** The orders that the module has yet to take. */
export const orders: object[] = [];

/** What the module has said that the worker needs to know. */
export const heard: { panic?: string; damage?: string; loaded?: Report } = {};

let files: File[] = [];
let bytesRead = 0;
let lastReported = -Infinity;

export function useFiles(given: File[]): void {
  files = given;
}

export function totalSize(files: File[]): number {
  return files.reduce((sum, file) => sum + file.size, 0);
}

export function report(message: Report): void {
  postMessage(message);
}

export function reportProgress(phase: string, loaded: number, total: number | undefined): void {
  if (loaded === total || performance.now() - lastReported >= PROGRESS_INTERVAL_MS) {
    lastReported = performance.now();
    report({ id: LOAD, kind: "progress", value: { phase, loaded, total } });
  }
}

export function nextOrder(): string | undefined {
  return orders.length > 0 ? JSON.stringify(orders.shift()) : undefined;
}

export function send(json: string): void {
  const message: Report = JSON.parse(json);
  if (message.kind === "damaged") heard.damage = String(message.value);
  // The worker may have to tidy up before the page hears how a load has ended.
  else if (message.id === LOAD) heard.loaded = message;
  else report(message);
}

export function readFile(index: number, offset: number, out: Uint8Array): void {
  try {
    const range = (files[index] as File).slice(offset, offset + out.length);
    const bytes = new Uint8Array(new FileReaderSync().readAsArrayBuffer(range));
    if (bytes.length < out.length) throw new Error("it has become shorter");
    out.set(bytes);
  } catch (error) {
    throw reasonOf(error);
  }
  // A weight that has two uses may be read twice.
  const total = totalSize(files);
  bytesRead += out.length;
  if (bytesRead < total) reportProgress("load", bytesRead, total);
}

export function panicked(message: string): void {
  heard.panic = message;
}
