"""One module for each view: its page, which the template of the same name draws, and its actions."""
