// Which of a directory's files to leave out. Paths are relative, with slashes.
import { posix } from "node:path";

import dockerignore from "@balena/dockerignore";
import gitignore from "ignore";

export interface Exclusions {
  excludes(path: string, isDirectory: boolean): boolean;
  /** Whether an excluded directory has to be read at all. It may be huge, or unreadable. */
  mayIncludeBelow(directory: string): boolean;
}

/** Each of `patterns` is a line of a .gitignore, or several. Git never looks into a directory that it leaves out. */
export function asGit(patterns: readonly string[]): Exclusions {
  const rules = gitignore({ ignorecase: false, allowRelativePaths: true }).add(linesOf(patterns.join("\n")));
  return {
    excludes: (path, isDirectory) => rules.ignores(isDirectory ? `${path}/` : path),
    mayIncludeBelow: () => false,
  };
}

/** To Docker every pattern counts from the root, and `!` can take in a file of an excluded directory. */
export function asDocker(text: string): Exclusions {
  const lines = linesOf(text);
  const rules = dockerignore.default({ ignorecase: false }).add(lines);
  const exceptions = lines
    .map((line) => line.trim())
    .filter((line) => line.startsWith("!"))
    .map((line) => posix.normalize(line.slice(1).trim()).replace(/^\/+/, ""));
  return {
    excludes: (path) => rules.ignores(path),
    mayIncludeBelow: (directory) => exceptions.some((glob) => reachesInto(glob, directory)),
  };
}

function linesOf(text: string): string[] {
  return text.replace(/^\uFEFF/, "").split(/\r?\n/);
}

function reachesInto(glob: string, directory: string): boolean {
  if (!glob.includes("**") && glob.split("/").length <= directory.split("/").length) return false;
  const [literal] = glob.split(/[*?[\\]/);
  return literal.startsWith(`${directory}/`) || `${directory}/`.startsWith(literal);
}
