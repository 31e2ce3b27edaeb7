// Forms that change something, the questions before them and the notices after.

import { demand } from "./api.js";
import { go, refresh } from "./page.js";

const NOTICE_SECONDS = { good: 4, bad: 12 };

function notify(words, tone) {
  const notice = Object.assign(document.createElement("p"), { className: tone, textContent: words });
  document.getElementById("notices").append(notice);
  if (tone in NOTICE_SECONDS) setTimeout(() => notice.remove(), NOTICE_SECONDS[tone] * 1000);
  return notice;
}

// Questions wait their turn. An upload can have one at any moment, and an answer must count for only one.
let lastAnswer = Promise.resolve();

function confirmed(question, consequence, verb) {
  return (lastAnswer = lastAnswer.then(() => ask(question, consequence, verb)));
}

function ask(question, consequence, verb) {
  const dialog = document.getElementById("confirmation");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = consequence;
  dialog.querySelector(".primary").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export function openDialog(dialog) {
  dialog.querySelector(".complaint").textContent = "";
  dialog.showModal();
}

export async function submit(form) {
  if (form.hasAttribute("aria-busy")) return;
  // These are read first, because the page goes on changing behind the question.
  const address = form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form));
  const { question, consequence } = form.dataset;
  const origin = location.href;
  if (question && !(await confirmed(question, consequence, form.querySelector("button").textContent))) return;
  const complaint = form.querySelector(".complaint");
  form.setAttribute("aria-busy", "true");
  try {
    const done = await (await demand(address, { method: "POST", body })).json();
    form.closest("dialog")?.close();
    form.reset();
    if (done.notice) notify(done.notice, "good");
    if (done.download) Object.assign(document.createElement("a"), { href: done.download, download: "" }).click();
    if (done.go_to && location.href === origin) await go(done.go_to);
    if (done.secret) reveal(done.secret);
  } catch (error) {
    if (form.closest("dialog[open]")) complaint.textContent = error.message;
    else notify(error.message, "bad");
  }
  form.removeAttribute("aria-busy");
  await refresh();
}

function reveal(secret) {
  const dialog = document.getElementById("secret");
  const field = dialog.querySelector("input");
  field.value = secret;
  dialog.addEventListener("close", () => (field.value = ""), { once: true });
  dialog.showModal();
  field.select();
}

export async function upload(chooser) {
  const { sandbox, uid } = chooser.dataset;
  const directory = decodeURIComponent(chooser.dataset.directory); // HTML would change a carriage return in it.
  const files = [...chooser.files];
  chooser.value = "";
  for (const file of files) {
    const query = new URLSearchParams({ uid, path: `${directory.replace(/\/$/, "")}/${file.name}` });
    let progress;
    try {
      const exists = await (await demand(`${sandbox}/exists?${query}`)).json();
      if (exists && !(await confirmed(`Replace ${file.name}?`, "Its present content is lost.", "Replace"))) continue;
      progress = notify(`Uploading ${file.name}…`, "busy");
      await demand(`${sandbox}/upload?${query}`, { method: "PUT", body: file });
      notify(`Uploaded ${file.name}`, "good");
    } catch (error) {
      notify(`${file.name} was not uploaded: ${error.message}`, "bad");
    }
    progress?.remove();
    await refresh();
  }
}
