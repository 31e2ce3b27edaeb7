// Requests to the console, each with the token.

// A token from the address replaces the stored one only once it has worked. Otherwise an old address from
// the browser's history, or a link on any site, would lock out every open tab.
let untried = null;

export function adoptToken() {
  untried = location.hash.match(/^#token=([\w-]+)/)?.[1] ?? untried;
  const path = location.pathname === "/" ? "/sandboxes" : location.pathname;
  history.replaceState(null, "", location.origin + path + location.search);
}

const token = () => untried ?? localStorage.getItem("token") ?? "";

export async function request(address, options = {}) {
  const sent = token();
  const response = await fetch(`/api${address}`, { ...options, headers: { Authorization: `Bearer ${sent}` } });
  if (sent !== untried) return response;
  untried = null;
  if (response.status === 401) return request(address, options);
  localStorage.setItem("token", sent); // Only this host and port can read it there.
  return response;
}

// As `request`, but a refusal is thrown, with the console's words for it.
export async function demand(address, options) {
  const response = await request(address, options).catch(() => {
    throw new Error("The console did not answer.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export function openSocket(address) {
  return new WebSocket(`ws://${location.host}/api${address}`, ["terminal", token()]);
}
