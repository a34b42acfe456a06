// The page's side of a worker: each order gets a queue of its reports.

import { KilnError } from "./errors.js";
import { type Failure, LOAD, type Order, type Report } from "./protocol.js";

/** The reports about one order. */
export class Inbox {
  #reports: Report[] = [];
  #failure: { reason: unknown } | undefined;
  #wake = (): void => {};

  constructor(
    readonly close: () => void,
    readonly signal: AbortSignal | undefined,
  ) {}

  push(report: Report): void {
    this.#reports.push(report);
    this.#wake();
  }

  /** From now on `next` throws, even if reports are unread. */
  fail(reason: unknown): void {
    this.#failure ??= { reason };
    this.close();
    this.#wake();
  }

  async next(): Promise<Report> {
    for (;;) {
      this.signal?.throwIfAborted();
      if (this.#failure) throw this.#failure.reason;
      const report = this.#reports.shift();
      if (report?.kind === "error") throw toError(report.value);
      if (report) return report;
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
      });
    }
  }
}

export class Channel {
  // Bundlers look for exactly this expression.
  #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  #inboxes = new Map<number, Inbox>();
  #nextId = LOAD;
  #end: KilnError | undefined;

  constructor() {
    this.#worker.onmessage = ({ data: report }: MessageEvent<Report>) => {
      if (report.kind === "fatal") return this.close(toError(report.value));
      const inbox = this.#inboxes.get(report.id);
      inbox?.push(report);
      if (report.kind === "done" || report.kind === "error") {
        this.#inboxes.delete(report.id);
        inbox?.close();
      }
    };
    this.#worker.onerror = ({ message }) => {
      const remedy = "serve the package's files from the page's own origin";
      const fault = `Kiln's worker failed (${message ?? "it did not load"}); ${remedy}`;
      this.close(new KilnError("download", fault));
    };
  }

  /** Sends an order. The first has to be the load. */
  open(order: (id: number) => Order, signal: AbortSignal | undefined): Inbox {
    if (this.#end) throw this.#end;
    signal?.throwIfAborted();
    const id = this.#nextId++;
    this.#worker.postMessage(order(id));
    const abort = () => inbox.fail(signal?.reason);
    const inbox = new Inbox(() => {
      signal?.removeEventListener("abort", abort);
      const isRunning = this.#inboxes.delete(id);
      if (isRunning && id !== LOAD) this.#worker.postMessage({ kind: "cancel", id });
    }, signal);
    signal?.addEventListener("abort", abort);
    this.#inboxes.set(id, inbox);
    return inbox;
  }

  /** Ends the worker, which frees the model. Running and later requests fail with `reason`. */
  close(reason: KilnError): void {
    this.#end ??= reason;
    this.#worker.terminate();
    for (const inbox of [...this.#inboxes.values()]) inbox.fail(reason);
  }
}

function toError({ code, message, param }: Failure): KilnError {
  return new KilnError(code, message, param);
}
