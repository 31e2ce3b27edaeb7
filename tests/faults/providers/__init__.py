"""Each provider as a run sees it, without the server's help: its set-up, its faults and its leftovers."""
