"""The template, such as "/items/{id}", of the route that served a request.

Invariant: a template is made of the app's own text and never of the request's, so no client can
make a series. That rules out `root_path`, which holds the values of a mount's parameters.
"""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from asyncmon._events.matching import Match, check_globs, compile_globs
from asyncmon._events.names import UNMATCHED_ROUTE
from asyncmon.integrations.asgi._types import Scope, path_below

_MAX_DEPTH = 16  # of mounts, and of middleware around a mounted app


class _Way(NamedTuple):
    """One way to an endpoint, from the outermost app."""

    endpoint: object
    template: str
    patterns: tuple[re.Pattern[str], ...]  # of the mounts on the way, and then its own
    methods: Collection[str] | None = None

    def matches(self, path: str) -> bool:
        if len(self.patterns) == 1:
            return self.patterns[0].match(path) is not None
        for mount in self.patterns[:-1]:
            found = mount.match(path)
            if found is None:
                return False
            path = f"/{found['path']}"
        return not self.patterns or self.patterns[-1].match(path) is not None


class Routes:
    """Reads what a framework has left in the scope, once it has routed the request."""

    def __init__(self, exclude: Match = ()) -> None:
        globs = check_globs(exclude, "exclude")
        self.has_exclusions = bool(globs)
        self._excluded = compile_globs(globs)
        self._known: dict[int, list[_Way]] = {}  # by the id of the endpoint, which they hold

    def excludes(self, template: str, scope: Scope) -> bool:
        """A request with no route goes by its path too."""
        names = [template]
        if template == UNMATCHED_ROUTE:
            names.append(path_below(scope.get("root_path"), scope))
        return any(map(self._excluded.match, names))

    def template_of(self, scope: Scope) -> str:
        template = scope.get("path_template")  # Litestar's key, which any app may set
        if template is None and "endpoint" in scope:
            known = self._known.get(id(scope["endpoint"]), ())
            template = _choose(known, scope) or self._of_starlette(scope)
        if template is None:
            route = scope.get("route")
            template = getattr(route, "path_format", None) or getattr(route, "path", None)
        if template and isinstance(template, str):
            return template
        return UNMATCHED_ROUTE

    def _of_starlette(self, scope: Scope) -> str | None:
        """Search the app's routes, as `scope["route"]` lacks the prefixes of mounts and routers."""
        endpoint = scope["endpoint"]
        routes = _routes_of(scope.get("router"))
        ways = [way for way in _walk(routes, prefix="", mounts=()) if way.endpoint is endpoint]
        if ways:
            self._known[id(endpoint)] = ways
        return _choose(ways, scope)


def _choose(ways: Iterable[_Way], scope: Scope) -> str | None:
    """The template of the way that the request took, as one function may serve several paths.

    As in Starlette, the first with the request's method wins.
    """
    root = scope.get("app_root_path", scope.get("root_path"))  # as it was before any mount
    path = path_below(root, scope)
    with_wrong_method = None
    for way in ways:
        if not way.matches(path):
            continue
        if not way.methods or scope["method"] in way.methods:
            return way.template
        if not with_wrong_method:
            with_wrong_method = way.template
    return with_wrong_method


def _walk(routes: list[Any], prefix: str, mounts: tuple[re.Pattern[str], ...]) -> Iterator[_Way]:
    """Each way through these routes, which lie under `prefix`, behind these mounts."""
    # FastAPI keeps an included router as one route, and has this function to list what is in it.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        pattern = getattr(route, "path_regex", None)
        endpoint = getattr(route, "endpoint", None)
        app = getattr(route, "app", None)
        if endpoint is not None and pattern is not None:
            methods = getattr(route, "methods", None)
            yield _Way(endpoint, prefix + route.path_format, (*mounts, pattern), methods)
        elif app is not None and len(mounts) < _MAX_DEPTH:
            if pattern:  # a mount
                template = prefix + route.path_format
                patterns = (*mounts, pattern)
            else:  # a host
                template = prefix + "/{path}"
                patterns = mounts
            inside = _routes_of(app)
            # It stays the endpoint if it serves any path, as for files, or if no route matches.
            yield _Way(app, UNMATCHED_ROUTE if inside else template, patterns)
            yield from _walk(inside, template.removesuffix("/{path}"), patterns)


def _routes_of(app: object) -> list[Any]:
    """An app's routes, also from inside middleware, which by custom keeps it as `app`."""
    for _ in range(_MAX_DEPTH):
        routes = getattr(app, "routes", None)
        if isinstance(routes, list):
            return routes
        app = getattr(app, "app", None)
    return []
