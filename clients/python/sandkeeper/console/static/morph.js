// Makes a part of the page like a newer drawing of it. What has not changed is left alone, and so keeps its
// focus, selection and scroll position. `data-key` says which elements are the same one.

const keyOf = (node) => node.dataset?.key;

export function morph(parent, wanted) {
  const wantedKeys = new Set([...wanted.children].map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (wantedKeys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const node of [...wanted.childNodes]) {
    const key = keyOf(node);
    const old = key ? keyed.get(key) : next?.nodeName === node.nodeName && !keyOf(next) ? next : null;
    keyed.delete(key);
    if (!old) {
      parent.insertBefore(node, next);
      continue;
    }
    // Moving an element would take its focus away, so the text before it goes instead.
    while (next && next !== old && !keyOf(next)) next = discard(next);
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old, next);
    update(old, node);
  }
  while (next) next = discard(next);
}

function discard(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(old, node) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data === node.data) return;
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.data.length));
    else old.data = node.data;
    return;
  }
  if (old.matches("[data-keeps], dialog[open], [aria-busy]")) return;
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morph(old, node);
}
