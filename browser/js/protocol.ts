// The messages between the page and its worker. src/host.rs has the module's side of them.

import type { ErrorCode } from "./errors.js";

export interface Settings {
  device: "auto" | "gpu" | "cpu";
  context?: number;
  chatTemplate?: string;
}

export type Order =
  | { kind: "load"; sources: (string | File)[]; settings: Settings }
  | { kind: "chat" | "complete"; id: number; body: string }
  | { kind: "cancel"; id: number };

/** The id under which a load is answered. */
export const LOAD = 0;

export interface Failure {
  code: ErrorCode;
  message: string;
  param?: string | null;
}

/** Each order ends with "done" or "error". After "fatal" the worker is of no more use. */
export type Report = { id: number } & (
  | { kind: "progress" | "damaged" | "started" | "chunk" | "done"; value: unknown }
  | { kind: "error" | "fatal"; value: Failure }
);
