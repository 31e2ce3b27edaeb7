"""Work that no caller waits for: timers, the reconciler and replicas."""
