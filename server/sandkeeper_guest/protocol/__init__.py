"""What the server and the guest agree on: each op with its arguments and its reply, and the limits."""
