// Matching whole paths against a glob. A regular expression would backtrack for ever on a line of many stars.

/** A star, or a test of one character. */
type Step = "*" | "**" | "**/" | ((character: string) => boolean);

const SYMBOL = /\*\*+\/?|\[\^?(?:\[:[a-z]+:\]|\\.|[^\]\\])+\]|\\.|./gsu;
const MEMBER = /\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?/gsu;
const NAMED_CLASSES = new Map(
  Object.entries({
    alnum: /[0-9A-Za-z]/,
    alpha: /[A-Za-z]/,
    blank: /[ \t]/,
    cntrl: /[\0-\x1f\x7f]/,
    digit: /[0-9]/,
    graph: /[!-~]/,
    lower: /[a-z]/,
    print: /[ -~]/,
    punct: /[!-/:-@[-`{-~]/,
    space: /[ \t\n\r]/,
    upper: /[A-Z]/,
    xdigit: /[0-9A-Fa-f]/,
  }),
);

/** Throws a `SyntaxError` if the glob is malformed. */
export function compile(glob: string, asGit: boolean): (path: string) => boolean {
  const steps: Step[] = [];
  const literals = [""];
  for (const { 0: symbol, index } of glob.matchAll(SYMBOL)) {
    if (symbol === "[") throw new SyntaxError("a [ is never closed");
    if (/^[*?[]/.test(symbol)) {
      steps.push(...wildcard(symbol, glob[index - 1], glob[index + symbol.length], asGit));
      literals.push("");
    } else {
      const literal = symbol.replace(/^\\(?=.)/s, "");
      steps.push((character) => character === literal);
      literals[literals.length - 1] += literal;
    }
  }
  // This rules out nearly every path, and much more quickly than the steps do.
  const longest = literals.reduce((a, b) => (b.length > a.length ? b : a));
  return (path) => path.includes(longest) && matches(steps, [...path]);
}

function wildcard(symbol: string, before: string | undefined, after: string | undefined, asGit: boolean): Step[] {
  if (symbol === "*") return ["*"];
  if (symbol === "?") return [(character) => character !== "/"];
  if (symbol.startsWith("[")) return [characterClass(symbol.slice(1, -1), asGit)];
  const hasSlash = symbol.endsWith("/");
  const isWholeName = (before ?? "/") === "/" && (hasSlash || after === undefined);
  if (isWholeName || !asGit) return [hasSlash ? "**/" : "**"];
  return hasSlash ? ["*", (character) => character === "/"] : ["*"];
}

/** No class matches a slash. To Git, but not to Docker, `[!a]` means `[^a]`. */
function characterClass(members: string, asGit: boolean): Step {
  const negated = members.length > 1 && (members[0] === "^" || (asGit && members[0] === "!"));
  const tests = Array.from(members.slice(Number(negated)).matchAll(MEMBER), ([member, name, low, high = low]) => {
    const named = NAMED_CLASSES.get(name);
    if (named) return (character: string) => named.test(character);
    if (name) throw new SyntaxError(`there is no class ${member}`);
    const [least, most] = [low.codePointAt(0)!, high.codePointAt(0)!];
    if (least > most) throw new SyntaxError(`the range ${member} runs backwards`);
    return (character: string) => least <= character.codePointAt(0)! && character.codePointAt(0)! <= most;
  });
  return (character) => character !== "/" && tests.some((test) => test(character)) !== negated;
}

/** Tries all ways at once. `reached[n]` says whether the steps so far can match the first n characters. */
function matches(steps: Step[], path: string[]): boolean {
  const reached = new Uint8Array(path.length + 1);
  reached[0] = 1;
  for (const step of steps) {
    const first = reached.indexOf(1);
    if (first < 0) return false;
    if (typeof step === "function") {
      for (let n = path.length - 1; n >= first; n--) reached[n + 1] = reached[n] && Number(step(path[n]));
      reached[first] = 0;
      continue;
    }
    for (let n = first; n < path.length; n++) {
      const atSlash = path[n] === "/";
      if (step === "*" ? reached[n] && !atSlash : step === "**" || atSlash) reached[n + 1] = 1;
    }
  }
  return reached[path.length] === 1;
}
