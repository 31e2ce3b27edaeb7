"""The child process that unpacks or deletes one layer. It imports nothing else of the server."""
