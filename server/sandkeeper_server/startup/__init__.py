"""The command `sandkeeper-server`: its settings, and its data directory."""
