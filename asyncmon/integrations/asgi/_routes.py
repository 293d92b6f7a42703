"""The template, such as "/items/{id}", of the route that served a request.

Invariant: a template is made of the app's own text and never of the request's, so no client can
make a series. That rules out `root_path`, which holds the values of a mount's parameters.
"""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from asyncmon.integrations.asgi._types import Scope, path_below

UNMATCHED = "unmatched"

_MAX_DEPTH = 16  # of mounts, and of middleware around a mounted app


class _Route(NamedTuple):
    """One way to an endpoint, from the outermost app."""

    endpoint: object
    template: str
    patterns: tuple[re.Pattern[str], ...]  # of the mounts on the way, and then its own
    methods: Collection[str] | None = None

    def matches(self, path: str) -> bool:
        for mount in self.patterns[:-1]:
            if (found := mount.match(path)) is None:
                return False
            path = f"/{found['path']}"
        return not self.patterns or self.patterns[-1].match(path) is not None


class Templates:
    """Reads what a framework has left in the scope, once it has routed the request."""

    def __init__(self) -> None:
        self._known: dict[int, list[_Route]] = {}  # by the id of the endpoint, which they hold

    def of(self, scope: Scope) -> str:
        template = scope.get("path_template")  # Litestar's key, which any app may set
        if template is None and "endpoint" in scope:
            template = self._of_starlette(scope)
        if template is None:
            route = scope.get("route")
            template = getattr(route, "path_format", None) or getattr(route, "path", None)
        return template if template and isinstance(template, str) else UNMATCHED

    def _of_starlette(self, scope: Scope) -> str | None:
        """Its `scope["route"]` lacks the prefixes of mounts and of FastAPI's included routers."""
        endpoint = scope["endpoint"]
        if template := _choose(self._known.get(id(endpoint), ()), scope):
            return template
        everything = _walk(_routes_of(scope.get("router")), "", ())
        if routes := [each for each in everything if each.endpoint is endpoint]:
            self._known[id(endpoint)] = routes
        return _choose(routes, scope)


def _choose(routes: Iterable[_Route], scope: Scope) -> str | None:
    """One function may serve several paths. As in Starlette, the first with the method wins."""
    root = scope.get("app_root_path", scope.get("root_path"))  # as it was before any mount
    path, wrong_method = path_below(root, scope), None
    for route in routes:
        if route.matches(path):
            if not route.methods or scope["method"] in route.methods:
                return route.template
            wrong_method = wrong_method or route.template
    return wrong_method


def _walk(routes: list[Any], prefix: str, mounts: tuple[re.Pattern[str], ...]) -> Iterator[_Route]:
    # FastAPI keeps an included router as one route, and has this function to list what is in it.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        pattern, app = getattr(route, "path_regex", None), getattr(route, "app", None)
        if (endpoint := getattr(route, "endpoint", None)) is not None and pattern is not None:
            methods = getattr(route, "methods", None)
            yield _Route(endpoint, prefix + route.path_format, (*mounts, pattern), methods)
        elif app is not None and len(mounts) < _MAX_DEPTH:  # a mount, or a host with no pattern
            template = prefix + route.path_format if pattern else f"{prefix}/{{path}}"
            patterns, inside = (*mounts, pattern) if pattern else mounts, _routes_of(app)
            # It stays the endpoint if it serves any path, as for files, or if no route matches.
            yield _Route(app, UNMATCHED if inside else template, patterns)
            yield from _walk(inside, template.removesuffix("/{path}"), patterns)


def _routes_of(app: object) -> list[Any]:
    """Also from inside middleware, which by custom keeps what it wraps as `app`."""
    for _ in range(_MAX_DEPTH):
        if isinstance(routes := getattr(app, "routes", None), list):
            return routes
        app = getattr(app, "app", None)
    return []
