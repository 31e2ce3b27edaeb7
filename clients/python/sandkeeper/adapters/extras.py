"""What an adapter says when its framework is not installed."""

from importlib.util import find_spec


def require_extra(extra: str, *, module: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"this adapter needs the extra {extra}: pip install 'sandkeeper[{extra}]', "
            f"or 'sandkeeper-client[{extra}]' if you have only the client",
            name=module,
        )
