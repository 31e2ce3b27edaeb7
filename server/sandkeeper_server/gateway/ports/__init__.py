"""The gateway through which callers reach a sandbox's ports."""
