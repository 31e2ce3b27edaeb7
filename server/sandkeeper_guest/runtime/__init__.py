"""What all ops use: the event loop, links, processes, users and the guest's protection."""
