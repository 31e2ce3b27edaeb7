"""The table of addresses, and how a view's result or failure becomes a response."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

import typer
from aiohttp import web
from aiohttp.typedefs import Handler

from sandkeeper import SandkeeperError, deadline, errors
from sandkeeper.console.drawing import explain, templates
from sandkeeper.console.guard import Guard, restrict
from sandkeeper.console.views import (
    command,
    commands,
    files,
    hosts,
    log,
    overview,
    sandboxes,
    snapshots,
    terminal,
    timeline,
    volumes,
    webhook,
    webhooks,
)
from sandkeeper.console.visit import Console, Done, State, Visit

View: TypeAlias = Callable[[Visit], Awaitable[State]]
Action: TypeAlias = Callable[[Visit], Awaitable[Done]]
Transfer: TypeAlias = Callable[[Visit], Awaitable[web.StreamResponse]]

_API = "/api"
"""The page at /volumes gets its content from /api/volumes."""
_BOX = "/sandboxes/{sandbox_id}"
_PAGES: dict[str, tuple[View, str]] = {
    "/sandboxes": (sandboxes.show, "sandboxes.html"),
    _BOX: (overview.show, "overview.html"),
    _BOX + "/commands": (commands.show, "commands.html"),
    _BOX + "/command": (command.show, "command.html"),
    _BOX + "/terminal": (terminal.show, "terminal.html"),
    _BOX + "/files": (files.show, "files.html"),
    _BOX + "/log": (log.show, "log.html"),
    _BOX + "/hosts": (hosts.show, "hosts.html"),
    _BOX + "/snapshots": (snapshots.show_of_sandbox, "snapshots.html"),
    _BOX + "/timeline": (timeline.show, "timeline.html"),
    "/snapshots": (snapshots.show, "snapshots.html"),
    "/volumes": (volumes.show, "volumes.html"),
    "/webhooks": (webhooks.show, "webhooks.html"),
    "/webhooks/{webhook_id}": (webhook.show, "webhook.html"),
}
_ACTIONS: dict[str, Action] = {
    "/sandboxes": sandboxes.create,
    _BOX + "/start": sandboxes.start,
    _BOX + "/stop": sandboxes.stop,
    _BOX + "/fork": sandboxes.fork,
    _BOX + "/destroy": sandboxes.destroy,
    _BOX + "/expose": overview.expose,
    _BOX + "/unexpose": overview.unexpose,
    _BOX + "/kill": command.kill,
    _BOX + "/download": files.prepare_download,
    _BOX + "/snapshots": snapshots.create,
    _BOX + "/restore": snapshots.restore,
    "/snapshots/{snapshot_id}/delete": snapshots.delete,
    "/volumes": volumes.create,
    "/volumes/{volume_id}/delete": volumes.delete,
    "/webhooks": webhooks.create,
    "/webhooks/{webhook_id}/delete": webhooks.delete,
    "/webhooks/{webhook_id}/redeliver": webhook.redeliver,
}
_TRANSFERS: list[tuple[str, str, Transfer]] = [
    ("GET", _BOX + "/shell", terminal.connect),
    ("GET", _BOX + "/image", files.image),
    ("GET", _BOX + "/exists", files.exists),
    ("PUT", _BOX + "/upload", files.upload),
]

_STATIC = Path(__file__).with_name("static")
_XTERM = Path(str(metadata.distribution("nicegui").locate_file("nicegui/elements/xterm/dist")))
"""NiceGUI's wheel has a current build of xterm.js. If it moves, only the terminal fails, and says why."""
_PING_SECONDS = 5
_PAGE_SECONDS = 15
_ACTION_SECONDS = 900
_FAILURES = (SandkeeperError, ValueError, OverflowError, typer.BadParameter)
_SERVER_AWAY = (errors.ConnectionFailedError, errors.ShuttingDownError, errors.StoreUnavailableError)


def application(console: Console, guard: Guard) -> web.Application:
    app = web.Application(middlewares=[guard.admit])
    app.on_response_prepare.append(restrict)
    for path, (view, template) in _PAGES.items():
        app.router.add_get(_API + path, _page(console, view, template))
    for path, action in _ACTIONS.items():
        app.router.add_post(_API + path, _action(console, action))
    for method, path, transfer in _TRANSFERS:
        app.router.add_route(method, _API + path, _transfer(console, transfer))
    app.router.add_get(_API + "/{unknown:.*}", _page(console, _unknown, "problem.html"))
    app.router.add_get("/download/{ticket}", _transfer(console, files.download), name="download")
    app.router.add_static("/static", _STATIC, name="static")
    app.router.add_get(r"/xterm/{file:index\.js|xterm\.css}", _xterm_file, name="xterm")
    app.router.add_get("/{address:.*}", _empty_page, name="empty-page")
    return app


async def _xterm_file(request: web.Request) -> web.StreamResponse:
    return web.FileResponse(_XTERM / request.match_info["file"])


async def _empty_page(_request: web.Request) -> web.StreamResponse:
    return web.FileResponse(_STATIC / "index.html")


async def _unknown(_visit: Visit) -> State:
    raise errors.NotFoundError("the console has no page at this address")


def _page(console: Console, view: View, template: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        visit = Visit(console, request, {**request.query, **request.match_info})
        try:
            with deadline(_PING_SECONDS):
                server = await console.client.server_info()
        except SandkeeperError as error:
            return web.Response(status=503, text=explain(error))
        try:
            with deadline(_PAGE_SECONDS):
                name, status, state = template, 200, await view(visit)
        except errors.SandboxStoppedError:
            name, status, state = "stopped.html", 200, {}
        except _SERVER_AWAY as error:
            return web.Response(status=503, text=explain(error))
        except _FAILURES as error:
            missing = isinstance(error, errors.NotFoundError)
            name, status = "problem.html", 404 if missing else 422
            state = {"problem": explain(error), "missing": missing}
        common = {
            "server": server,
            "server_address": console.client.address,
            "may_write": not server.read_only,
            "segments": request.rel_url.parts[2:],
            "query": dict(request.query),
            "box": visit.box and visit.box.info,
        }
        text = await asyncio.to_thread(lambda: templates.get_template(name).render({**common, **state}))
        return web.Response(status=status, text=text, content_type="text/html")

    return handle


def _action(console: Console, action: Action) -> Handler:
    async def respond(visit: Visit) -> web.StreamResponse:
        form = {name: value for name, value in (await visit.request.post()).items() if isinstance(value, str)}
        visit.fields = {**form, **visit.fields}
        try:
            with deadline(_ACTION_SECONDS):
                return web.json_response(asdict(await action(visit)))
        finally:
            # Its event may arrive after the page has looked again.
            if visit.box:
                console.fleet.note_change(visit.box.id)

    return _transfer(console, respond)


def _transfer(console: Console, transfer: Transfer) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await transfer(Visit(console, request, {**request.query, **request.match_info}))
        except _FAILURES as error:
            return web.Response(status=422, text=explain(error))

    return handle
