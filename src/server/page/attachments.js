// Files that go with a message: reading them, and showing them.

import { element, formatBytes, icon, iconButton } from "./dom.js";

/** @import { Attachment } from "./conversation.js" */

/** Several files of these sizes still fit in the largest request that the server takes. */
const MAX_BYTES = { text: 4e6, image: 30e6, audio: 30e6 };
const MEDIA = {
  image: {
    capability: "vision",
    noun: "pictures",
    types: /jpe?g$|png$|webp$|gif$|bmp$/,
    formats: "JPEG, PNG, WebP, GIF or BMP",
  },
  audio: {
    capability: "audio",
    noun: "sound",
    types: /wave?$|mpeg$|mp3$|flac$|ogg$|^$/,
    formats: "WAV, MP3, FLAC or Ogg Vorbis",
  },
};

/** Why a model cannot take this kind of file, if it cannot. @param {Attachment["kind"]} kind @param {string[]} capabilities */
export function mismatch(kind, capabilities) {
  if (kind === "text" || capabilities.includes(MEDIA[kind].capability)) return undefined;
  return `this model takes no ${MEDIA[kind].noun}; choose one that does`;
}

/** Copies a file, since the original may change. @param {File} file @param {string[]} capabilities @returns {Promise<Attachment>} */
export async function readAttachment(file, capabilities) {
  const isImage = file.type.startsWith("image/") && !file.type.includes("svg");
  const isAudio = file.type.startsWith("audio/") || /\.og[ag]$/i.test(file.name);
  const kind = isImage ? "image" : isAudio ? "audio" : "text";
  const fault = mismatch(kind, capabilities);
  if (fault) throw new Error(fault);
  if (kind !== "text" && !MEDIA[kind].types.test(file.type))
    throw new Error(`its format cannot be read; convert it to ${MEDIA[kind].formats}`);
  if (file.size > MAX_BYTES[kind])
    throw new Error(`it is over ${formatBytes(MAX_BYTES[kind])}; attach a smaller file`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const blob =
    kind === "text"
      ? new Blob([decodeText(bytes)], { type: "text/plain" })
      : new Blob([bytes], { type: file.type });
  return { name: file.name, kind, blob };
}

/** @param {Uint8Array} bytes */
function decodeText(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0") && !text.startsWith("%PDF-")) return text;
  } catch {
    // It is refused below, like any other binary file.
  }
  throw new Error("it is not a picture, a sound or Unicode text; save it as one of those");
}

/** @param {Blob} blob @returns {Promise<string>} */
export function toBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => {
      const url = String(reader.result);
      resolve(blob.size > 0 ? url.slice(url.lastIndexOf(",") + 1) : "");
    };
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

const urls = new FinalizationRegistry((/** @type {string} */ url) => URL.revokeObjectURL(url));

/** @param {Attachment} attachment @param {() => void} [remove] */
export function showAttachment({ name, kind, blob }, remove) {
  const node = element("li", { className: kind, title: name });
  if (kind !== "image") {
    const size = element("small", {}, [formatBytes(blob.size)]);
    node.append(icon("file"), element("span", {}, [name]), size);
  }
  if (kind !== "text") {
    const src = URL.createObjectURL(blob);
    urls.register(node, src);
    node.append(
      kind === "image"
        ? element("img", { src, alt: name })
        : element("audio", { src, controls: true, ariaLabel: name }),
    );
  }
  if (remove) node.append(iconButton("close", `Remove ${name}`, remove));
  return node;
}
