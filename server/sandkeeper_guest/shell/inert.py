"""Recognises scripts that cannot change their shell, such as `ls` or `git status`. Most scripts are such.

Dumping the state after a command costs more than a small command does, and grows with the state. A
doubtful script counts as not inert, which only costs that time.
"""

# These could join another command to the first, assign a variable, or open a descriptor.
_SYNTAX = b"$`;&|<>(){}\n"
_NAME_PUNCTUATION = b"_-./+"
# Bash's keywords and builtins, less `echo`, `pwd` and `true`.
_OWN_WORDS = frozenset(
    b"""case coproc do done elif else esac fi for function if in select then time until while . alias bg
    bind break builtin caller cd command compgen complete compopt continue declare dirs disown
    enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout
    mapfile popd printf pushd read readarray readonly return set shift shopt source suspend test
    times trap type typeset ulimit umask unalias unset wait""".split()
)


def sole_program(script: bytes) -> bytes:
    """The one program that the script runs, unless a function or an alias has that name. Empty if unsure."""
    line = script.strip(b" \n")
    name = line.partition(b" ")[0]
    is_one_command = len(line.translate(None, _SYNTAX)) == len(line)
    is_program = name.translate(None, _NAME_PUNCTUATION).isalnum() and name not in _OWN_WORDS
    return name if is_one_command and is_program else b""
