// Fetches and instantiates the WebAssembly module.

import { KilnError, reasonOf } from "./errors.js";
import instantiate from "./kiln.js";
import relaxedBodies from "./relaxed.js";
import { jspi } from "./webgpu.js";

/** Whether a function is valid that applies the SIMD instruction `opcode` to a vector and itself. */
function hasInstruction(...opcode: number[]): boolean {
  const body = [0, 0x20, 0, 0x20, 0, 0xfd, ...opcode, 0x0b];
  const header = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
  const types = [1, 6, 1, 0x60, 1, 0x7b, 1, 0x7b];
  const functions = [3, 2, 1, 0];
  const code = [10, body.length + 2, 1, body.length, ...body];
  return WebAssembly.validate(new Uint8Array([...header, ...types, ...functions, ...code]));
}

/** The instruction is `i8x16.relaxed_swizzle`. */
export const hasRelaxedSimd = hasInstruction(0x80, 0x02);

/** Gives the module's `turn`, which says whether any work is left. */
export async function loadModule(): Promise<() => number | Promise<number>> {
  const url = new URL("./kiln_bg.wasm", import.meta.url);
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const module = hasRelaxedSimd ? response : withoutRelaxedSimd(await response.arrayBuffer());
    const { turn } = await instantiate({ module_or_path: module });
    return jspi?.promising(turn) ?? turn;
  } catch (error) {
    const remedy = "serve it with the page, and use a current browser";
    throw new KilnError("download", `cannot load ${url} (${reasonOf(error)}); ${remedy}`);
  }
}

function withoutRelaxedSimd(module: ArrayBuffer): ArrayBuffer {
  for (const [start, end] of relaxedBodies) new Uint8Array(module).fill(0, start, end);
  return module;
}
