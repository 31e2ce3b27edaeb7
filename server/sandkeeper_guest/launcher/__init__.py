"""The process on the server's host that forks a guest for each local sandbox.

Starting Python and importing the guest take longer than all of a sandbox's isolation, so they are done once:

    stage.py      once for each server: prepares what sandboxes share, in a mount namespace of its own
    forker.py     imports the whole guest, and then forks for each request
    sandbox.py    in the fork: isolates it, and turns it into the guest
    exchange.py   in the fork, and in the server: what the two say to each other
    shares.py     in the fork: mounts its volumes and the host's directories

The server decides what a sandbox looks like, and says so in two plans, which `plan.py` describes. Only the
fork reads them, so the launcher holds nothing of any tenant.
"""
