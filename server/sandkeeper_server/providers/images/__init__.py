"""Images from registries: their names, logins, and the store of unpacked layers."""
