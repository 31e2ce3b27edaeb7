// Which of a directory's files to leave out. Paths are relative, with slashes.
//
// The last rule that matches a path decides, and one that begins with `!` takes it in. To Docker, a rule that matches
// a directory also matches all that is in it. Git judges each path by itself, and never looks into a directory that
// it leaves out.
import { posix } from "node:path";

import { compile } from "./globs.js";

export interface Exclusions {
  excludes(path: string, isDirectory: boolean): boolean;
  /** Whether an excluded directory has to be read at all. It may be huge, or unreadable. */
  mayIncludeBelow(directory: string): boolean;
}

interface Rule {
  glob: string;
  matches(path: string): boolean;
  includes: boolean;
  onlyDirectories: boolean;
}

/** Each of `patterns` is a line of a .gitignore, or several. A bare name matches at any depth. */
export function asGit(patterns: readonly string[]): Exclusions {
  const lines = patterns.flatMap(linesOf).map(withoutTrailingSpaces).filter(Boolean);
  const lastFirst = lines.map((line) => ruleOf(line, true)).reverse();
  return {
    excludes: (path, isDirectory) =>
      lastFirst.find((rule) => (isDirectory || !rule.onlyDirectories) && rule.matches(path))?.includes === false,
    mayIncludeBelow: () => false,
  };
}

/** To Docker every pattern counts from the root, and `!` can take in a file of an excluded directory. */
export function asDocker(text: string): Exclusions {
  const lines = linesOf(text).map((line) => line.trim());
  const lastFirst = lines
    .filter(Boolean)
    .map((line) => ruleOf(line, false))
    .reverse();
  return {
    excludes(path) {
      const lineage = Array.from(`${path}/`.matchAll(/\//g), ({ index }) => path.slice(0, index));
      return lastFirst.find((rule) => lineage.some(rule.matches))?.includes === false;
    },
    mayIncludeBelow: (directory) => lastFirst.some((rule) => rule.includes && reachesInto(rule.glob, directory)),
  };
}

function linesOf(text: string): string[] {
  return text
    .replace(/^\uFEFF/, "")
    .split(/\r?\n|\r$/)
    .filter((line) => !line.startsWith("#"));
}

/** A space that is escaped stays. */
function withoutTrailingSpaces(line: string): string {
  let end = line.length;
  while (line[end - 1] === " " && line[end - 2] !== "\\") end--;
  return line.slice(0, end);
}

function ruleOf(line: string, asGit: boolean): Rule {
  const includes = line.startsWith("!");
  const pattern = asGit ? line.slice(Number(includes)) : line.slice(Number(includes)).trim();
  if (!pattern) throw new TypeError('the pattern "!" names nothing to include');
  const path = posix.normalize(pattern).replace(/^\/|\/$/g, "");
  const glob = asGit && !pattern.slice(0, -1).includes("/") ? `**/${path}` : path;
  try {
    return { glob, matches: compile(glob, asGit), includes, onlyDirectories: pattern.endsWith("/") };
  } catch (error) {
    throw new TypeError(`the pattern ${JSON.stringify(line)} is malformed: ${(error as SyntaxError).message}`);
  }
}

function reachesInto(glob: string, directory: string): boolean {
  if (!glob.includes("**") && glob.split("/").length <= directory.split("/").length) return false;
  const [literal] = glob.split(/[*?[\\]/);
  return literal.startsWith(`${directory}/`) || `${directory}/`.startsWith(literal);
}
