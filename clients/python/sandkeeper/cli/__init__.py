"""The `sandkeeper` command."""

import gc

__all__ = ["main"]


def main() -> None:
    # What imports create is never garbage. Scanning it would slow the start, and the exit too.
    gc.disable()
    from sandkeeper.cli import app

    gc.freeze()
    gc.enable()
    app.main()
