"""One instance's life: starting, supervising and stopping it, and the link to its guest."""
