"""The local provider's program for sandboxes' trees; `__main__.py` describes it.

It lies outside `local`, because importing that package would slow each of its starts.
"""
