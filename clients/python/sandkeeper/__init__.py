"""The Sandkeeper client. Exception classes are in `sandkeeper.errors`.

with sandkeeper.Client() as client, client.sandbox() as box:
    print(box.exec("uname -a").stdout)
"""

from typing import TYPE_CHECKING

from sandkeeper import errors as errors

if TYPE_CHECKING:
    from sandkeeper._exports import *  # noqa: F403
else:
    # The server, and programs that use only the stubs in `sandkeeper.v1`, have no need of the SDK.

    def __getattr__(name: str) -> object:
        _import_exports()
        if name not in globals():
            raise AttributeError(f"module 'sandkeeper' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _import_exports()
        return list(globals())

    def _import_exports() -> None:
        import importlib

        exports = importlib.import_module("sandkeeper._exports")
        globals().update({name: getattr(exports, name) for name in ("__all__", *exports.__all__)})
