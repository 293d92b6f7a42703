"""Route templates, with the real FastAPI and Starlette."""

import asyncio

import pytest

from asyncmon.integrations.asgi import AsyncmonMiddleware

fastapi = pytest.importorskip("fastapi")

from fastapi.middleware.gzip import GZipMiddleware  # noqa: E402
from starlette.applications import Starlette  # noqa: E402
from starlette.responses import Response  # noqa: E402
from starlette.routing import Host, Mount, Route  # noqa: E402


async def plain(request):
    return Response()


async def shared():
    pass


async def broken():
    raise KeyError


def build():
    items = fastapi.APIRouter(prefix="/items")
    items.get("/{id}")(shared)
    items.post("/{name}")(shared)
    nested = fastapi.APIRouter()
    nested.include_router(items, prefix="/{shop}")
    inner = fastapi.FastAPI()
    inner.include_router(items)
    inner.mount("/deep/{id}", Starlette(routes=[Route("/{id:int}", plain)]))
    nested.mount("/mounted", inner)
    app = fastapi.FastAPI()
    app.get("/")(shared)
    app.get("/broken")(broken)
    app.get("/files/{rest:path}")(shared)
    app.include_router(items, prefix="/v1")
    app.include_router(items, prefix="/v2")
    app.include_router(nested, prefix="/shops")
    app.mount("/tenants/{id}", GZipMiddleware(inner))
    app.mount("/static", Response())
    app.router.routes.append(Mount("/plain", routes=[Route("/{a}", plain)]))
    app.router.routes.append(Host("{who}.test", Starlette(routes=[Route("/hosted/{a}", plain)])))
    return app


def call(app, line, host=b"localhost", root_path=""):
    async def receive():
        await asyncio.Event().wait()

    async def send(message):
        pass

    method, path = line.split(" ")
    scope = {"type": "http", "method": method, "path": path, "root_path": root_path}
    scope |= {"query_string": b"", "headers": [(b"host", host)]}
    asyncio.run(app(scope, receive, send))


def seen(bus):
    return [f"{each.labels['route']} {each.labels['status']}" for each in bus.collect()]


@pytest.fixture(params=["added", "wrapped"])
def app(request, bus):
    app = build()
    if request.param == "wrapped":
        return AsyncmonMiddleware(app, bus=bus)
    app.add_middleware(AsyncmonMiddleware, bus=bus)
    return app


ROUTES = {
    "GET /": "/ 200",
    "GET /docs": "/docs 200",
    "GET /files/a/b": "/files/{rest} 200",
    "GET /v1/items/1": "/v1/items/{id} 200",
    "GET /v2/items/1": "/v2/items/{id} 200",
    "POST /v2/items/1": "/v2/items/{name} 200",
    "PUT /v2/items/1": "/v2/items/{id} 405",
    "GET /shops/a/items/1": "/shops/{shop}/items/{id} 200",
    "GET /shops/mounted/deep/1/2": "/shops/mounted/deep/{id}/{id} 200",
    "GET /tenants/a/items/1": "/tenants/{id}/items/{id} 200",
    "GET /tenants/a/deep/b/3": "/tenants/{id}/deep/{id}/{id} 200",
    "GET /static/a/b.css": "/static/{path} 200",
    "GET /plain/1": "/plain/{a} 200",
    "GET /nowhere": "unmatched 404",
    "PUT /tenants/a/nowhere": "unmatched 404",
    "POST /tenants/a/deep/b/c": "unmatched 404",
    "PATCH /plain/1/2": "unmatched 404",
    "GET /v1/items/1/": "unmatched 307",
}


@pytest.mark.parametrize("root_path", ["", "/behind/proxy"])
def test_each_request_is_labelled_by_its_whole_template(app, bus, root_path):
    for _ in range(2):  # the second time, what is known of each endpoint is used again
        for line in ROUTES:
            call(app, line.replace(" ", f" {root_path}"), root_path=root_path)
    assert sorted(seen(bus)) == sorted(ROUTES.values())
    assert {each.summary.count for each in bus.collect()} == {2}


def test_a_hosts_name_stays_out_of_the_label(app, bus):
    call(app, "GET /hosted/1", host=b"a.test")
    call(app, "GET /nowhere", host=b"b.test")
    assert seen(bus) == ["/hosted/{a} 200", "unmatched 404"]


def test_an_exception_is_counted_by_type_on_either_side_of_the_error_page(app, bus):
    with pytest.raises(KeyError):
        call(app, "GET /broken")
    assert (seen(bus), bus.collect()[0].errors) == (["/broken 500"], {"KeyError": 1})


def test_a_route_that_is_added_later_is_found(bus):
    app = fastapi.FastAPI()
    app.add_middleware(AsyncmonMiddleware, bus=bus)
    for name in "ab":
        app.get(f"/{name}/{{id}}")(shared)
        call(app, f"GET /{name}/1")
    assert seen(bus) == ["/a/{id} 200", "/b/{id} 200"]
