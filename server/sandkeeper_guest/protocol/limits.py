"""The bounds on sessions, commands and the log. The server checks requests against them and reports them."""

KIB = 1024
MIB = 1024 * KIB

DEFAULT_SESSION = "default"

MAX_SESSIONS = 128
MAX_QUEUED_COMMANDS = 256  # Scripts that wait for one session's shell.
MAX_ACTIVE_COMMANDS = 1024  # Queued and running, in all sessions.
MAX_QUEUED_BYTES = 64 * MIB  # Their scripts and input.
MAX_SCRIPT_BYTES = 2 * MIB
MAX_ARGV_BYTES = 2 * MIB
MAX_SHELL_STATE_BYTES = 16 * MIB
MAX_SERVICES = 32
MAX_SERVICE_BYTES = 256 * KIB  # Its script or arguments, input and variables.

MAX_WHOLE_FILE_BYTES = 16 * KIB  # With its path, such a write is a small request.
SMALL_REQUEST_BYTES = 20 * KIB  # A request up to this size is not refused because larger ones wait.
MAX_TUNNELS = 256  # In each direction. It leaves most of a link's streams to commands and files.
MAX_PENDING_NOTICES = 2000  # With this many not yet in the journal, work that would make another waits.

DEFAULT_OUTPUT_BYTES = 256 * KIB
MAX_OUTPUT_RUNS = 1024
MAX_OUTPUT_BYTES = 2_000_000  # Two of these fit gRPC's default 4 MiB.
SPOOL_BYTES = 64 * MIB  # Of each output of a streamed command.
ALL_SPOOL_BYTES = 512 * MIB  # Of a sandbox. Past this, a spool grows no further than LEAST_SPOOL_BYTES.
LEAST_SPOOL_BYTES = 4 * MIB  # Enough for the answer to an Exec, and for a reader that slows its command.

KEPT_COMMANDS = 1000
KEPT_OUTPUT_BYTES = 16 * KIB  # Of each output, in a command's record.
# The commands that ended last keep their whole spools, for retries and late readers.
RECENT_SPOOLS = 32
RECENT_SPOOL_BYTES = 256 * MIB

# What the guest keeps on the sandbox's disk does not count towards its limit, up to these sizes. Commands
# can write to the named files, so they are also the most by which it can pass the limit.
RECORD_FILES = ("commands", "commands.new", "log", "outbox")  # In the guest's state directory.
UNCOUNTED_RECORD_BYTES = 128 * MIB
UNCOUNTED_SPOOL_BYTES = 2 * ALL_SPOOL_BYTES

MAX_EDITS = 256
MAX_EDIT_FILE_BYTES = 16 * MIB
MAX_PATTERN_BYTES = 16 * KIB
MAX_SEARCH_SECONDS = 20.0
MAX_WATCHED_DIRECTORIES = 65_536  # In one watch.

MAX_HISTORY_BYTES = 12 * MIB  # The log and the command records that a restore carries over.
MAX_HISTORY_RECORD_BYTES = 7 * MIB

KILL_GRACE_SECONDS = 2.0

GENERATION_SHIFT = 40
"""A position in the log or the outbox is `generation << GENERATION_SHIFT | n`, with n above zero."""
