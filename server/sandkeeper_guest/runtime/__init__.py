"""What every op stands on: the event loop, links, processes, users and the guest's protection."""
