"""States, decisions and changes, as pure functions."""
