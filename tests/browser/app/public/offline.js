// A service worker that keeps the app's own files, as an app that works offline has. It keeps no model.

addEventListener("install", () => skipWaiting());
addEventListener("activate", (event) => event.waitUntil(clients.claim()));
addEventListener("fetch", (event) => {
  if (!event.request.url.endsWith(".gguf")) event.respondWith(fetchOrRecall(event.request));
});

async function fetchOrRecall(request) {
  const cache = await caches.open("app");
  await cache.add(request).catch(() => {});
  return cache.match(request);
}
