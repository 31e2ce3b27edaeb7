"""What callers ask for: to create, use, change, inspect and destroy sandboxes."""
