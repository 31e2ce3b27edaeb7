"""The process on the server's host that forks a guest for each local sandbox. It never runs inside one."""
