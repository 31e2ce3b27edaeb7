"""The program inside each sandbox. Standard library only.

Each import makes every sandbox slower to start and larger. So the modules that a first command needs import
only `os` and C modules, and keep `typing` behind `TYPE_CHECKING = False`; the rest load on first use.
"""
