"""A sandbox's directories and files, and moving files in and out."""

import posixpath
from pathlib import PurePosixPath
from urllib.parse import quote

from aiohttp import web

from sandkeeper import AsyncSandbox, FileInfo, SandkeeperError
from sandkeeper.console.visit import Done, State, Visit, link

_MAX_ENTRIES = 2000
_WINDOW_BYTES = 128 * 1024
_MAX_IMAGE_BYTES = 10 * 1024 * 1024
_UPLOAD_PIECE_BYTES = 256 * 1024
_IMAGE_TYPES = {
    ".avif": "image/avif",
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".webp": "image/webp",
}
# A sandbox's bytes are never given a type that a browser would act on.
_INERT = {
    "Content-Type": "application/octet-stream",
    "Content-Security-Policy": "sandbox; default-src 'none'",
}


async def show(visit: Visit) -> State:
    box = await visit.sandbox()
    file = await box.files.stat(_path(visit))
    here = PurePosixPath(posixpath.normpath(file.path))
    state = {"file": file, "here": here, "parents": list(reversed(here.parents))}
    if file.type == "directory":
        entries = await box.files.list(file.path, max_results=_MAX_ENTRIES + 1)
        ordered = sorted(entries[:_MAX_ENTRIES], key=lambda entry: entry.type != "directory")
        return {**state, "page": visit.page_of(ordered), "has_more": len(entries) > _MAX_ENTRIES}
    if file.type == "file":
        return {**state, **await _content(box, file, visit.number("offset", 0))}
    return state


async def _content(box: AsyncSandbox, file: FileInfo, offset: int) -> State:
    image_type = _IMAGE_TYPES.get(PurePosixPath(file.path).suffix.lower())
    data = await box.files.read_bytes(file.path, offset=offset, length=_WINDOW_BYTES)
    return {
        "image_type": image_type if file.size <= _MAX_IMAGE_BYTES else None,
        "text": None if b"\0" in data else data.decode(errors="replace"),
        "start": offset,
        "end": offset + len(data),
        "window_bytes": _WINDOW_BYTES,
    }


def _path(visit: Visit) -> str:
    """Not stripped, since a name may end in a space."""
    return visit.fields.get("path") or "."


async def image(visit: Visit) -> web.Response:
    data = await (await visit.sandbox()).files.read_bytes(_path(visit), length=_MAX_IMAGE_BYTES)
    return web.Response(body=data, headers=_INERT)


async def exists(visit: Visit) -> web.Response:
    return web.json_response(await (await visit.sandbox()).files.exists(_path(visit)))


async def upload(visit: Visit) -> web.Response:
    box = await visit.sandbox()
    await box.files.write(_path(visit), visit.request.content.iter_chunked(_UPLOAD_PIECE_BYTES))
    return web.Response(status=204)


async def prepare_download(visit: Visit) -> Done:
    box = await visit.sandbox()
    return Done(
        download=link("download", visit.console.tickets.issue(box, await box.files.stat(_path(visit))))
    )


async def download(visit: Visit) -> web.StreamResponse:
    """A directory comes as a tar archive."""
    if (ticket := visit.console.tickets.redeem(visit.fields["ticket"])) is None:
        raise web.HTTPUnauthorized(text="This download has been used, or has expired.")
    files, path = ticket.box.files, ticket.file.path
    name = PurePosixPath(path).name or ticket.box.id
    if ticket.file.type == "directory":
        name, pieces = f"{name}.tar", files.download_archive(path)
    else:
        pieces = files.stream(path)
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    response = web.StreamResponse(headers={**_INERT, "Content-Disposition": disposition})
    async with pieces:
        first = await anext(pieces, b"")
        await response.prepare(visit.request)
        try:
            await response.write(first)
            async for piece in pieces:
                await response.write(piece)
        except (SandkeeperError, ConnectionError):
            # Ending the response would have the browser keep a part of the file as the whole.
            if transport := visit.request.transport:
                transport.abort()
    return response
