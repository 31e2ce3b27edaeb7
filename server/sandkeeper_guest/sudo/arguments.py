"""Reads sudo's command line."""

from __future__ import annotations

from sandkeeper_guest.sudo.messages import Options

USAGE = """\
usage: sudo [-bEHnPS] [-D directory] [-g group] [-u user] [VAR=value] [-i | -s] [command [argument ...]]
       sudo -l [command] | -v | -k | -K | -V | -h
"""
HELP = f"""\
Run a command as root, or as another user. No password is asked for.

{USAGE}
  -u, --user=USER          run as this user, by name or #uid
  -g, --group=GROUP        run with this group, by name or #gid
  -D, --chdir=DIRECTORY    run in this directory
  -E, --preserve-env       keep the environment
      --preserve-env=LIST  keep these variables
  -H, --set-home           set HOME to the user's, even with -E
  -P, --preserve-groups    keep your own groups
  -i, --login              run the user's login shell, or the command in it
  -s, --shell              run your shell, or the command in it
  -b, --background         do not wait for the command
  -l, --list               say what you may run
  -v, --validate           check that you may use sudo
  -A, -B, -k, -K, -n, -N, -p PROMPT and -S are about passwords, and do nothing.
"""

_LETTERS = {
    "askpass": "A",
    "background": "b",
    "bell": "B",
    "chdir": "D",
    "edit": "e",
    "group": "g",
    "help": "h",
    "list": "l",
    "login": "i",
    "no-update": "N",
    "non-interactive": "n",
    "preserve-env": "E",
    "preserve-groups": "P",
    "prompt": "p",
    "remove-timestamp": "K",
    "reset-timestamp": "k",
    "set-home": "H",
    "shell": "s",
    "stdin": "S",
    "user": "u",
    "validate": "v",
    "version": "V",
}
_WITH_VALUE = {"u": "user", "g": "group", "D": "directory", "p": ""}
_SWITCHES = {
    "b": "background",
    "E": "preserve_env",
    "H": "set_home",
    "i": "login",
    "P": "preserve_groups",
    "s": "shell",
}
_ACTIONS = {"h": "help", "K": "forget", "l": "list", "v": "validate", "V": "version"}


class UsageError(Exception):
    pass


def parse(words: list[str]) -> Options:
    options = Options(argv=[], assignments={}, preserved=[])
    rest, letters = words[::-1], set()
    while rest:
        word = rest.pop()
        if word == "--":
            break
        if word.startswith("--"):
            letters.add(_read_long(options, word, rest))
        elif word.startswith("-") and word != "-":
            letters.update(_read_short(options, word, rest))
        elif word.find("=") > 0 and not word.startswith("/"):
            name, _, options.assignments[name] = word.partition("=")
        else:
            rest.append(word)
            break
    options.argv = rest[::-1]
    if options.login and (options.shell or options.preserve_env):
        raise UsageError(f"you may not specify both the -i and -{'s' if options.shell else 'E'} options")
    if options.action == "run" and not (options.argv or options.login or options.shell):
        if "k" not in letters:
            raise UsageError("a command is needed")
        options.action = "forget"
    if options.argv and options.action in ("forget", "validate"):
        raise UsageError("-K and -v take no command")
    return options


def _read_long(options: Options, word: str, rest: list[str]) -> str:
    """As with getopt, any beginning of a name will do if it fits only one."""
    name, has_value, value = word[2:].partition("=")
    fitting = [letter for full, letter in _LETTERS.items() if full.startswith(name)]
    if len(fitting) != 1:
        raise UsageError(f"{'ambiguous' if fitting else 'unrecognized'} option '--{name}'")
    [letter] = fitting
    if letter == "E" and has_value:
        options.preserved += filter(None, value.split(","))
    elif has_value and letter not in _WITH_VALUE:
        raise UsageError(f"option '--{name}' takes no value")
    else:
        _apply(options, letter, [value] if has_value else rest)
    return letter


def _read_short(options: Options, word: str, rest: list[str]) -> str:
    for end, letter in enumerate(word[1:], 2):
        _apply(options, letter, [word[end:]] if word[end:] else rest)
        if letter in _WITH_VALUE:
            return word[1:end]
    return word[1:]


def _apply(options: Options, letter: str, values: list[str]) -> None:
    """An option that takes a value removes the last of `values`."""
    if letter in _WITH_VALUE:
        if not values or (not values[-1] and letter != "p"):
            raise UsageError(f"option -{letter} needs a value")
        value = values.pop()
        if _WITH_VALUE[letter]:
            setattr(options, _WITH_VALUE[letter], value)
    elif letter in _SWITCHES:
        setattr(options, _SWITCHES[letter], True)
    elif letter in _ACTIONS:
        options.action = _ACTIONS[letter]
    elif letter == "e":
        raise UsageError("-e is not supported; run the editor itself with sudo")
    elif letter not in _LETTERS.values():
        raise UsageError(f"invalid option -- '{letter}'")
