"""The names that a sandbox has for itself."""

USER = "sandbox"
HOME = "/home/sandbox"
HOSTNAME = "sandbox"

NETWORK_FILES = {
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
    "resolv.conf": "",
}
"""By their names under /etc."""
