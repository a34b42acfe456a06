// The tests call these from the page. They also show that the package's types fit a user's code.

import * as kiln from "kiln-llm";

async function answer(model: kiln.Model, messages: kiln.ChatMessage[]): Promise<string> {
  const params = { messages, temperature: 0, max_tokens: 7 };
  let text = "";
  for await (const chunk of await model.chat.completions.create({ ...params, stream: true })) {
    text += chunk.choices[0]?.delta.content ?? "";
  }
  return text;
}

async function failure(work: Promise<unknown>): Promise<object> {
  const error = await work.then(() => new Error("it succeeded")).catch((error: Error) => error);
  const { name, message } = error;
  const { code, param } = error instanceof kiln.KilnError ? error : { code: null, param: null };
  return { name, message, code, param };
}

Object.assign(window, { kiln, answer, failure });
