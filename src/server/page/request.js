// What the model is shown of a conversation.

import { mismatch, toBase64 } from "./attachments.js";
import { settings } from "./settings.js";

/** @import { Attachment, Message } from "./conversation.js" */

/** @param {Message | undefined} reply */
export function wasTooLong(reply) {
  return Boolean(reply?.isContextFull && reply.error);
}

/** Whether the message before it was too long, or had a file that cannot be read. @param {Message | undefined} reply */
export function wasRefused(reply) {
  return wasTooLong(reply) || Boolean(reply?.isFileRefused);
}

/** How many of a branch's first messages the user chose to leave out. @param {Message[]} messages */
export function forgottenIn(messages) {
  return messages.findLast((message) => message.role === "assistant")?.forgotten ?? 0;
}

/** A message that was refused is left out, or every later one would be refused too. @param {Message[]} messages @param {number} forgotten */
export function remembered(messages, forgotten) {
  return messages.filter(
    ({ content, attachments }, at) =>
      at >= forgotten && (content || attachments) && !wasRefused(messages[at + 1]),
  );
}

/** The index of the turn that starts the later half, or 0 if there is only one turn. @param {Message[]} messages @param {number} forgotten */
export function halfway(messages, forgotten) {
  const turns = remembered(messages, forgotten).filter(({ role }) => role === "user");
  const middle = turns.length > 1 && turns[Math.floor(turns.length / 2)];
  return middle ? messages.indexOf(middle) : 0;
}

/** The number of files that a model cannot take, since they were sent to another. @param {Message[]} messages @param {string[]} capabilities */
export function countOmitted(messages, capabilities) {
  const files = messages.flatMap(({ attachments = [] }) => attachments);
  return files.filter(({ kind }) => mismatch(kind, capabilities)).length;
}

/** @param {Attachment} attachment @param {string[]} capabilities */
async function part({ name, kind, blob }, capabilities) {
  if (mismatch(kind, capabilities)) return { type: "text", text: `[${kind} omitted]` };
  if (kind === "text")
    return {
      type: "text",
      text: `<file name=${JSON.stringify(name)}>\n${await blob.text()}\n</file>\n`,
    };
  const data = await toBase64(blob);
  return kind === "image"
    ? { type: "image_url", image_url: { url: `data:${blob.type};base64,${data}` } }
    : { type: "input_audio", input_audio: { data, format: name.split(".").at(-1) } };
}

/** The `messages` of a chat request. @param {Message[]} messages @param {string[]} capabilities */
export async function requestMessages(messages, capabilities) {
  const toPart = (/** @type {Attachment} */ file) => part(file, capabilities);
  const convert = async (/** @type {Message} */ { role, content, reasoning, attachments }) => ({
    role,
    content: attachments
      ? [...(await Promise.all(attachments.map(toPart))), { type: "text", text: content }]
      : content,
    reasoning_content: reasoning,
  });
  const { system } = settings();
  const said = await Promise.all(messages.map(convert));
  return system?.trim() ? [{ role: "system", content: system }, ...said] : said;
}
