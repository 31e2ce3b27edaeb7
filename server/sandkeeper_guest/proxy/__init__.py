"""Points the sandbox's programs at the egress proxy: by variables where that works, and else by files."""

PROXY_HOST = "127.0.0.1"
PROXY_PORT = 61080  # Above the kernel's range of ephemeral ports, and not a common choice of servers.
