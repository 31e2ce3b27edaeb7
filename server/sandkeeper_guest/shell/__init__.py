"""A session's persistent bash, and the state that it hands on."""
