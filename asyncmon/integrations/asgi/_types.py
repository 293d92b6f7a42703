"""ASGI's types, spelled as Starlette spells them, so that a type checker accepts its apps."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


def path_below(root: str | None, scope: Scope) -> str:
    """The request's path, without the prefix under which a proxy or a mount serves the app."""
    path: str = scope.get("path", "")
    if root and f"{path}/".startswith(f"{root}/"):
        return path[len(root) :]
    return path
