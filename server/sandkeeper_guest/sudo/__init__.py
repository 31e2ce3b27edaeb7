"""Sandkeeper's own `sudo`, which needs no set-user-id program.

    client (the caller's process) ──socket──▶ service (in the guest) ──fork──▶ monitor ──fork──▶ the command

The service reads nothing. The monitor reads the request, judges it by the uid that the kernel attaches,
starts the command with the caller's descriptors, and passes signals one way and the exit status the other.
"""
