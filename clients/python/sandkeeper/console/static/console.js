// The entry point: what each click, key and form does.

import { openDialog, submit, upload } from "./actions.js";
import { adoptToken } from "./api.js";
import { go, refresh } from "./page.js";
import "./image.js";
import "./terminal.js";

const CLICKS = {
  "[data-opens]": (button) => openDialog(button.nextElementSibling),
  "[data-closes]": (button) => button.closest("dialog").close(),
  "[data-chooses-files]": (button) => button.nextElementSibling.click(),
  "[data-switches-theme]": switchTheme,
  ".skip": () => document.getElementById("main")?.focus(),
  'a[href^="/"]': (link) => go(link.getAttribute("href")),
};

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (localStorage.getItem("theme") || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", other === system ? "" : other);
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
}

function search(form, options) {
  const query = String(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  go(location.pathname + (query && `?${query}`), options);
}

addEventListener("click", (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  for (const [selector, act] of Object.entries(CLICKS)) {
    const element = event.target.closest(selector);
    if (!element) continue;
    event.preventDefault();
    return void act(element);
  }
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method === "dialog") return;
  event.preventDefault();
  if (form.method === "post") submit(form);
  else search(form);
});

addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-live]")) search(target.form, { replace: true });
});

addEventListener("change", ({ target }) => {
  if (target.type === "file") upload(target);
});

addEventListener("keydown", (event) => {
  const field = document.querySelector("[role=search] input");
  if (event.key !== "/" || !field || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  field.focus();
});

function start() {
  adoptToken();
  refresh();
}

addEventListener("popstate", start); // Also when a new token is pasted into the address of an open page.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
applyTheme();
start();
