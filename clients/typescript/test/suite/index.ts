import "./commands.js";
import "./files.js";
import "./sandboxes.js";
import "./tools.js";
