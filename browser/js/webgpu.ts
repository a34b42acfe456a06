// What src/gpu/web.rs needs of WebGPU beyond wgpu, and its way of waiting.

/** JavaScript Promise Integration, which lets a WebAssembly stack wait for a promise. */
interface Jspi {
  Suspending: new (wait: () => Promise<void>) => unknown;
  promising: (work: () => number) => () => Promise<number>;
}

export const jspi = "Suspending" in WebAssembly ? (WebAssembly as unknown as Jspi) : undefined;

let adapter: GPUAdapter | null | undefined;
let resume = (): void => {};

/** Until this is called, the module finds no GPU. Without JSPI it never does. */
export async function findAdapter(): Promise<void> {
  adapter = jspi && (await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" }));
  if (hasSubgroups()) {
    // wgpu cannot ask for them. The worker is Kiln's alone, so the page does not see this change.
    const request = GPUAdapter.prototype.requestDevice;
    GPUAdapter.prototype.requestDevice = function (descriptor) {
      const requiredFeatures = [...(descriptor?.requiredFeatures ?? []), "subgroups" as const];
      return request.call(this, { ...descriptor, requiredFeatures });
    };
  }
}

export function adapterName(): string | undefined {
  if (!adapter) return undefined;
  const name = `${adapter.info.vendor} ${adapter.info.architecture}`.trim() || "the GPU";
  return name.replace(/^./, (first) => first.toUpperCase());
}

export function hasSubgroups(): boolean {
  return adapter?.features.has("subgroups") ?? false;
}

function woken(): Promise<void> {
  return new Promise((resolve) => {
    resume = resolve;
  });
}

export const sleep = jspi ? new jspi.Suspending(woken) : woken;

export function wake(): void {
  resume();
}
