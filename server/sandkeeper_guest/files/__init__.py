"""FileService inside the sandbox.

A call runs in a forked worker, which has become the caller's user and makes ordinary blocking system calls.
So the kernel checks permissions, a slow file system stalls only that call, and the memory that a call needed
goes with its worker. Only workers import the modules that use `tarfile` or `re`, which cost megabytes.

`worker.py` is the worker's program, `workers.py` the guest's hold on it, and `channel.py` what they exchange.
"""
