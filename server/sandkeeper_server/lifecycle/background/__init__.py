"""Work that no caller waits for: timers, cleanups, the reconciler and replicas."""
