"""The guest with a Python of its own, packed to run in any image."""
