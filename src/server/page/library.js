// The dialog of models: those that the server has, downloads, and the search for more.

import * as api from "./api.js";
import {
  byId,
  describe,
  element,
  formatBytes,
  iconButton,
  keepingFocus,
  onClick,
  setChildren,
  setText,
  textButton,
  ViewCache,
} from "./dom.js";
import { allModels, canChat, chooseModel, refreshModels } from "./models.js";

const dialog = byId("library", HTMLDialogElement);
const query = byId("hub-query", HTMLInputElement);
const results = byId("results", HTMLElement);
const [DOWNLOADING_POLL_MS, IDLE_POLL_MS] = [400, 3000];
const FITS = {
  gpu: "Fits the GPU",
  split: "Fits, partly on the CPU",
  memory: "Fits in memory",
  none: "Too large for the free memory",
  unknown: "",
};
/** @type {Record<string, string>} */
const ABILITIES = {
  vision: "pictures",
  audio: "sound",
  thinking: "reasoning",
  embedding: "embeddings",
  rerank: "reranking",
};

/** @type {api.Library | undefined} */
let library;
let [pollTimer, latestPoll, latestSearch] = [0, 0, 0];
/** @type {ViewCache<Row>} */
const modelRows = new ViewCache();
/** @type {ViewCache<Row>} */
const downloadRows = new ViewCache();

class Row {
  detail = element("small");
  bar = element("progress", { hidden: true });

  /** @param {string} name @param {HTMLElement[]} buttons */
  constructor(name, buttons) {
    this.buttons = buttons;
    this.bar.ariaLabel = name;
    const text = element("div", {}, [element("b", {}, [name]), this.detail, this.bar]);
    this.node = element("li", {}, [text, ...buttons]);
  }
}

/** Does what a button asks for, and shows the outcome. @param {() => Promise<unknown>} work */
async function act(work) {
  const fault = byId("library-fault", HTMLElement);
  setText(fault, "");
  await work().catch((error) => setText(fault, describe(error)));
  if (fault.textContent) fault.scrollIntoView({ block: "nearest" });
  await poll();
}

async function poll() {
  clearTimeout(pollTimer);
  const mine = ++latestPoll;
  const state = await api.library().catch(() => library);
  if (mine !== latestPoll) return;
  const ended = (/** @type {api.Library=} */ it) =>
    JSON.stringify(it?.downloads.filter((download) => download.has_ended) ?? []);
  if (ended(state) !== ended(library)) refreshModels();
  library = state;
  showLibrary();
  if (state?.downloads.some((it) => !it.has_ended))
    pollTimer = setTimeout(poll, DOWNLOADING_POLL_MS);
  else if (dialog.open) pollTimer = setTimeout(poll, IDLE_POLL_MS);
}

export function showLibrary() {
  const needsModel = allModels()?.some(canChat) === false;
  byId("first-run", HTMLElement).hidden = !needsModel;
  byId("ready", HTMLElement).hidden = needsModel;
  const state = library;
  if (!state) return;
  keepingFocus(() => {
    byId("hub", HTMLElement).hidden = !state.may_pull;
    byId("no-pull", HTMLElement).hidden = state.may_pull;
    showModels(state);
    showDownloads(state);
  });
}

/** @param {string} name */
function modelRow(name) {
  const use = () => {
    chooseModel(name);
    dialog.close();
  };
  const remove = () => {
    if (confirm(`Delete ${name} from the server's disk?`))
      act(() => api.deleteModel(name).then(refreshModels));
  };
  const chat = Object.assign(textButton("Chat", use, "outlined"), {
    ariaLabel: `Chat with ${name}`,
  });
  return new Row(name, [chat, iconButton("delete", `Delete ${name}`, remove)]);
}

/** @param {api.Library} state */
function showModels({ loaded, may_manage }) {
  const pairs = modelRows.pair(
    allModels() ?? [],
    ({ id }) => id,
    ({ id }) => modelRow(id),
  );
  for (const [model, { node, detail, buttons }] of pairs) {
    const running = loaded.find(({ name }) => name === model.id);
    const facts = [
      formatBytes(model.meta.size),
      ...model.meta.capabilities.flatMap((name) => ABILITIES[name] ?? []),
      running ? `loaded on ${running.device}, using ${formatBytes(running.memory)}` : "not loaded",
    ];
    setText(detail, facts.join(" · "));
    node.classList.toggle("loaded", running !== undefined);
    const [chat, remove] = buttons;
    if (chat && remove) [chat.hidden, remove.hidden] = [!canChat(model), !may_manage];
  }
  const nodes = pairs.map(([, row]) => row.node);
  setChildren(byId("installed", HTMLElement), nodes);
  byId("none-installed", HTMLElement).hidden = nodes.length > 0;
}

/** @param {api.Library} state */
function showDownloads({ downloads, serves_store }) {
  const make = (/** @type {api.Download} */ { name, has_ended }) => {
    const label = has_ended ? "Dismiss" : "Cancel";
    const button = textButton(label, () => act(() => api.cancelDownload(name)));
    return new Row(name, [Object.assign(button, { ariaLabel: `${label} ${name}` })]);
  };
  const pairs = downloadRows.pair(downloads, (it) => `${it.has_ended}/${it.name}`, make);
  const done = serves_store
    ? "Downloaded."
    : "Downloaded. To use it, start the server with it, or with no model.";
  for (const [{ total, completed, has_ended, error }, { bar, detail }] of pairs) {
    const progress = total ? `${formatBytes(completed)} of ${formatBytes(total)}` : "Starting…";
    setText(detail, error ?? (has_ended ? done : progress));
    detail.className = error ? "none" : "";
    Object.assign(bar, { hidden: has_ended, max: total || 1, value: completed });
  }
  const nodes = pairs.map(([, row]) => row.node);
  setChildren(byId("downloads", HTMLElement), nodes);
  const isBusy = downloads.some((it) => !it.has_ended);
  byId("open-library", HTMLElement).classList.toggle("writing", isBusy);
}

/** @param {api.RemoteFile} file */
function fileRow({ name, size, fit }) {
  const start = async () => {
    await act(() => api.startDownload(name));
    byId("downloads", HTMLElement).scrollIntoView({ block: "nearest" });
  };
  const button = textButton("Download", start, "outlined");
  button.ariaLabel = `Download ${name}`;
  const row = new Row(name.slice(name.lastIndexOf("/") + 1), [button]);
  row.detail.append([formatBytes(size), FITS[fit]].filter(Boolean).join(" · "));
  row.detail.className = fit;
  return row.node;
}

/** A repository, whose files are asked for when it is opened. @param {string} name @param {string} note */
function repository(name, note, open = false) {
  const files = element("ul", { className: "rows" });
  const summary = element("summary", {}, [name, " ", element("small", {}, [note])]);
  const details = element("details", {}, [summary, files]);
  const say = (/** @type {string} */ text) => files.replaceChildren(element("li", {}, [text]));
  details.addEventListener("toggle", async () => {
    if (!details.open || files.querySelector("button")) return;
    say("Looking…");
    try {
      const found = await api.remoteFiles(name);
      if (found.length > 0) files.replaceChildren(...found.map(fileRow));
      else say("It has no GGUF. Search for its name, to find a repository that has.");
    } catch (error) {
      say(describe(error));
    }
  });
  details.open = open;
  return details;
}

async function search() {
  const [text, mine] = [query.value.trim(), ++latestSearch];
  if (/[/:]/.test(text)) return results.replaceChildren(repository(text, "", true));
  results.replaceChildren(element("p", {}, ["Searching…"]));
  const describeHit = (/** @type {{name: string, downloads: number | null}} */ hit) =>
    repository(hit.name, hit.downloads ? `${hit.downloads.toLocaleString()} downloads` : "");
  const nodes = await api.searchHub(text).then(
    (hits) =>
      hits.length > 0 ? hits.map(describeHit) : [element("p", {}, ["The hub has no match."])],
    (error) => [element("p", { className: "fault", role: "alert" }, [describe(error)])],
  );
  const inRegistry = /^[\w.-]+$/.test(text) ? [repository(text, "in Ollama's registry")] : [];
  if (mine === latestSearch) results.replaceChildren(...nodes, ...inRegistry);
}

export async function openLibrary() {
  dialog.showModal();
  await Promise.all([refreshModels(), poll()]);
}

export function setUpLibrary() {
  for (const id of ["open-library", "get-model"]) onClick(id, openLibrary);
  onClick("close-library", () => dialog.close());
  byId("hub-form", HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    search();
  });
  for (const suggestion of byId("suggestions", HTMLElement).querySelectorAll("button")) {
    suggestion.addEventListener("click", () => {
      query.value = suggestion.textContent;
      search();
    });
  }
  // A download may be running from before a reload.
  poll();
}
