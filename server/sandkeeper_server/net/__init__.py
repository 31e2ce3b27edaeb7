"""Name lookups and address rules, for connections that the server makes on someone else's behalf."""
