// A sandbox's image. An SVG in an <img> runs no script and loads nothing. Its address is a data: URL, because
// a blob: URL that was opened in a tab of its own would have the console's origin.

import { demand } from "./api.js";

class SandboxImage extends HTMLElement {
  async connectedCallback() {
    try {
      const bytes = await (await demand(this.getAttribute("address"))).blob();
      const reader = new FileReader();
      await new Promise((resolve) => {
        reader.onloadend = resolve;
        reader.readAsDataURL(new Blob([bytes], { type: this.getAttribute("type") }));
      });
      const image = Object.assign(new Image(), { src: reader.result, alt: "The file as an image" });
      await image.decode();
      this.replaceChildren(image);
    } catch (error) {
      this.textContent = `The image cannot be shown. ${error.message}`;
    }
  }
}

customElements.define("sandbox-image", SandboxImage);
