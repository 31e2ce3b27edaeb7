import "./abandoned.js";
import "./commands.js";
import "./files.js";
import "./outages.js";
import "./sandboxes.js";
import "./tools.js";
