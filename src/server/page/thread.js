// Shows the open branch of a conversation, and follows its end.

import { branch, childrenByParent } from "./conversation.js";
import { byId, setChildren, ViewCache } from "./dom.js";
import { MessageView } from "./message.js";
import { replyIn } from "./replies.js";
import { halfway } from "./request.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Actions } from "./message.js" */

const thread = byId("thread", HTMLElement);
const scroller = byId("scroller", HTMLElement);
const NEAR_END_PIXELS = 24;
/** @type {ViewCache<MessageView>} */
const cache = new ViewCache();
/** Only scrolling up ends this. A change of size, of the thread or of the draft, does not. */
let isFollowing = true;
let lastTop = 0;

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
}

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", noteScroll);
const observer = new ResizeObserver(() => isFollowing && scrollToEnd());
observer.observe(thread);
observer.observe(scroller);

/** @param {Conversation} conversation @param {Actions} actions */
export function showThread(conversation, actions) {
  const [messages, children] = [branch(conversation), childrenByParent(conversation)];
  const pairs = cache.pair(
    messages,
    ({ id }) => `${conversation.id}/${id}`,
    (message) => new MessageView(message, actions),
  );
  pairs.forEach(([message, view], at) => {
    const { id, parent, isContextFull = false, forgotten = 0 } = message;
    view.show({
      message,
      versions: children.get(parent) ?? [],
      edit: conversation.drafts[`edit:${id}`],
      reply: replyIn(conversation.id),
      canForget: isContextFull && halfway(messages.slice(0, at), forgotten) > 0,
    });
  });
  const nodes = pairs.map(([, view]) => view.node);
  setChildren(thread, nodes);
  byId("welcome", HTMLElement).hidden = nodes.length > 0;
}

/** @param {Conversation} conversation @param {string} id */
export function viewOf(conversation, id) {
  return cache.views.get(`${conversation.id}/${id}`);
}
