/**
 * What kind of thing went wrong. Later versions may add others.
 *
 * - `input`: an argument is wrong, or the model is not made for the request.
 * - `too_long`: the prompt has more tokens than the context holds.
 * - `model`: the file is damaged, is not a model, or needs something that Kiln lacks.
 * - `device`: the GPU is missing or was lost, or memory ran out.
 * - `download`: the server could not be reached, refused, or broke off.
 * - `quota`: the site's storage has no room for the model.
 * - `io`: a file or the site's storage cannot be read or written.
 */
export type ErrorCode = "input" | "too_long" | "model" | "device" | "download" | "quota" | "io";

/** Its message is one line with the cause and a remedy. That may be reworded, so match on `code`. */
export class KilnError extends Error {
  override readonly name = "KilnError";

  /** @param param The field of the request that is at fault, if one is. */
  constructor(
    readonly code: ErrorCode,
    message: string,
    readonly param: string | null = null,
  ) {
    super(message);
  }
}

/** @internal */
export function reasonOf(error: unknown): string {
  return (error instanceof Error ? error.message : String(error)).replace(/\.?(\n.*)?$/s, "");
}
