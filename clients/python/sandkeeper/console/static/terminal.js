// A shell in a sandbox. views/terminal.py is the other end of its socket.

import { openSocket } from "./api.js";

const MAX_PASTE_BYTES = 1024 * 1024;
const CANNOT_LOAD =
  "The terminal could not be loaded. Reload the page. If that does not help, the installed NiceGUI has " +
  "moved its xterm.js: run “pip install nicegui==4.2.0”, and start the console again.";

class SandboxTerminal extends HTMLElement {
  #close = () => {};

  connectedCallback() {
    this.querySelector("button").onclick = () => this.#open();
  }

  disconnectedCallback() {
    this.#close();
  }

  async #open() {
    const [button, status, screen] = ["button", "[role=status]", ".screen > div"].map((s) => this.querySelector(s));
    button.hidden = true;
    this.#close();
    try {
      const xterm = await import("/xterm/index.js");
      if (this.isConnected) this.#connect(xterm, button, status, screen);
    } catch (error) {
      status.textContent = `${CANNOT_LOAD} (${error.message})`;
    }
  }

  #connect({ Terminal, FitAddon }, button, status, screen) {
    const style = getComputedStyle(screen.parentElement);
    const terminal = new Terminal({
      fontFamily: style.fontFamily,
      fontSize: 13,
      scrollback: 5000,
      theme: { background: style.backgroundColor, foreground: style.color },
      linkHandler: { activate() {} }, // A link that a program prints may hide where it leads.
    });
    const fitter = new FitAddon();
    terminal.loadAddon(fitter);
    terminal.open(screen);
    fitter.fit();

    const socket = openSocket(`${this.getAttribute("address")}&rows=${terminal.rows}&columns=${terminal.cols}`);
    const send = (message) => socket.readyState === WebSocket.OPEN && socket.send(message);
    let ending = "The connection to the console was lost.";
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      status.textContent = "Connected. Leaving this page ends the shell. Shift+Esc moves the focus out.";
      terminal.focus();
    };
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") ending = data;
      else terminal.write(new Uint8Array(data), () => send(JSON.stringify({ drawn: data.byteLength })));
    };
    socket.onclose = () => {
      status.textContent = ending;
      button.hidden = false;
      if (this.contains(document.activeElement)) button.focus();
    };

    terminal.onData((text) => {
      const keys = new TextEncoder().encode(text);
      if (keys.length <= MAX_PASTE_BYTES) send(keys);
      else status.textContent = "Nothing was pasted, as the text is over 1 MiB. Upload it as a file.";
    });
    terminal.onBinary((text) => send(Uint8Array.from(text, (letter) => letter.charCodeAt(0))));
    terminal.onResize(({ rows, cols }) => send(JSON.stringify({ rows, columns: cols })));
    // Tab belongs to the shell, so the keyboard needs another way out.
    terminal.attachCustomKeyEventHandler((event) => {
      const leaves = event.key === "Escape" && event.shiftKey;
      if (leaves) document.querySelector(".tabs [aria-current]").focus();
      return !leaves;
    });
    const resizes = new ResizeObserver(() => fitter.fit());
    resizes.observe(screen);

    this.#close = () => {
      resizes.disconnect();
      socket.onmessage = socket.onclose = null;
      socket.close();
      terminal.dispose();
    };
  }
}

customElements.define("sandbox-terminal", SandboxTerminal);
