// Requests to the console, each with the token.

// Takes the token out of the address, and keeps it where only this host and port can read it.
export function adoptToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) localStorage.setItem("token", given);
  const path = location.pathname === "/" ? "/sandboxes" : location.pathname;
  history.replaceState(null, "", location.origin + path + location.search);
}

const token = () => localStorage.getItem("token") ?? "";

export function request(address, options = {}) {
  return fetch(`/api${address}`, { ...options, headers: { Authorization: `Bearer ${token()}` } });
}

// As `request`, but a refusal is thrown, with the console's words for it.
export async function demand(address, options) {
  const response = await request(address, options);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export function openSocket(address) {
  return new WebSocket(`ws://${location.host}/api${address}`, ["terminal", token()]);
}
