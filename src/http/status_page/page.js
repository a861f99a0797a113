// Changes only what differs, so that selected text stays selected.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!fresh.attributes || shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, next] = [[...shown.childNodes], [...fresh.childNodes]];
  next.forEach((node, place) => (old[place] ? patch(old[place], node) : shown.append(node)));
  old.slice(next.length).forEach((node) => node.remove());
}

async function refresh() {
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(3000) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    // A proxy may answer with a page of its own.
    if (!page.getElementById("stale")) throw new Error("not the relay's page");
    patch(document.body, page.body);
    document.title = page.title;
  } catch {
    document.body.className = "stale";
    document.getElementById("stale").hidden = false;
    document.title = "Stale · outbox-relay";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
