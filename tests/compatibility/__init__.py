"""What releases stored and sent, and upgrades from them. docs/releasing.md says how a set is saved."""
