// Compiles WGSL with Tint: `node compile_wgsl.cjs DAWN.node DIRECTIVES KERNEL.wgsl...`.
// For each kernel it prints a line of JSON: null if Tint accepts it, and otherwise the message.
const { readFileSync } = require("node:fs");

const [addon, directives, ...paths] = process.argv.slice(2);
// Dawn's null backend validates everything and needs no GPU.
const instance = require(addon).create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);

async function compileAll() {
  const adapter = await instance.requestAdapter();
  const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });
  const compile = async (code) => {
    device.pushErrorScope("validation");
    device.createShaderModule({ code });
    return (await device.popErrorScope())?.message.trim() ?? null;
  };
  let lines = "";
  for (const path of paths) {
    lines += `${JSON.stringify(await compile(directives + readFileSync(path, "utf8")))}\n`;
  }
  // A lost device reports no errors, which would look like success.
  if ((await compile("not WGSL")) === null) throw new Error("Tint accepts anything");
  return lines;
}

// The instance would keep the process alive. Exporting it keeps it from being collected early.
module.exports = instance;
compileAll().then((lines) => process.stdout.write(lines, () => process.exit()));
