// Shows the view for the current address, and keeps it current for as long as it can be seen.

import { request } from "./api.js";
import { morph } from "./morph.js";

const RETRY_SECONDS = 1;
const ANSWER_SECONDS = 25; // Longer than routes.py lets a page take.
const page = document.getElementById("page");
const outage = document.getElementById("outage");

let shown = { address: null, html: null };
let timer, loading;

const here = () => location.pathname + location.search;

export async function go(address, { replace = false } = {}) {
  history[replace || address === here() ? "replaceState" : "pushState"](null, "", address);
  await refresh();
}

export async function refresh() {
  clearTimeout(timer);
  loading?.abort();
  const attempt = (loading = new AbortController());
  // A suspended console or a dead tunnel never answers, and the page would go on looking current.
  timer = setTimeout(() => attempt.abort(), ANSWER_SECONDS * 1000);
  const address = here();
  document.body.classList.toggle("navigating", address !== shown.address);
  let seconds = RETRY_SECONDS;
  try {
    const response = await request(address, { signal: attempt.signal });
    const text = await response.text();
    if (response.headers.get("Content-Type")?.startsWith("text/html")) {
      seconds = draw(address, text);
    } else if (response.status === 401) {
      page.replaceChildren();
      shown = { address: null, html: null };
      report("This page needs its token.", "Open the address that “sandkeeper console” printed.");
    } else if (response.status === 503) {
      report("The server is not available. Trying again…", text);
    } else {
      report("The console failed to draw this page.", "Its terminal has the details.");
    }
  } catch {
    if (attempt !== loading) return;
    report("The console does not answer. Trying again…", "Is “sandkeeper console” still running?");
  }
  document.body.classList.remove("navigating");
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
}

// What was last shown stays, dimmed.
function report(title, detail) {
  outage.firstElementChild.textContent = title;
  outage.lastElementChild.textContent = detail;
  outage.hidden = false;
}

// Returns the seconds until the view wants to be drawn again.
function draw(address, html) {
  outage.hidden = true;
  const moved = address !== shown.address;
  if (moved || html !== shown.html) {
    const reading = new Set([...page.querySelectorAll("[data-follows]")].filter((box) => !isAtEnd(box)));
    if (moved) for (const dialog of page.querySelectorAll("dialog[open]")) dialog.close();
    const wanted = document.createElement("template");
    wanted.innerHTML = html;
    morph(page, wanted.content);
    for (const box of page.querySelectorAll("[data-follows]")) {
      if (moved || !reading.has(box)) box.scrollTop = box.scrollHeight;
    }
  }
  const { title, refresh: seconds } = page.querySelector("[data-refresh]").dataset;
  if (moved) arrive(title);
  shown = { address, html };
  return Number(seconds);
}

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 24;

function arrive(title) {
  document.title = `${title} · Sandkeeper`;
  if (document.activeElement.closest("form[data-live]")) return;
  for (const form of page.querySelectorAll("form")) form.reset();
  for (const box of page.querySelectorAll(".source")) box.scrollTo(0, 0);
  scrollTo(0, 0);
  // A tab keeps the focus. After any other link, the keyboard goes on from the new content.
  if (shown.address && !document.activeElement.closest(".top nav, .tabs, .choices, .pager, dialog")) {
    document.getElementById("main").focus({ preventScroll: true });
  }
}
