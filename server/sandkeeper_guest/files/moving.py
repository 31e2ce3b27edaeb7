"""Renaming, also from one file system to another."""

import errno
import os
import stat

from sandkeeper_guest.files.drafts import temporary_name
from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.files.trees import make_directories, open_directory, own_entry, remove


def move(source: str, destination: str, *, overwrite: bool) -> None:
    source = own_entry(source)
    status = os.lstat(source)
    if not os.access(os.path.dirname(source), os.W_OK):
        raise FileFailure("FILE_PERMISSION_DENIED", "the user may not change its directory")
    try:
        _move(source, status, destination, overwrite)
    except OSError as error:
        raise FileFailure.of(error, destination) from None


def _move(source: str, status: os.stat_result, destination: str, overwrite: bool) -> None:
    is_directory = stat.S_ISDIR(status.st_mode)
    entry = destination.rstrip("/") if is_directory else destination
    parent, name = os.path.split(entry)
    if name in ("", ".", ".."):
        raise FileFailure("INVALID_PATH", "the destination must end with the new name", destination)
    if is_directory and (os.path.realpath(parent) + "/").startswith(os.path.realpath(source) + "/"):
        raise FileFailure("INVALID_PATH", "a directory cannot move into itself", destination)
    if os.path.lexists(entry):
        if not overwrite:
            raise FileFailure("FILE_EXISTS", "it exists; set overwrite to replace it", destination)
        # `rename` would report success, and leave the source where it is.
        if entry != source and os.path.samestat(status, os.lstat(entry)):
            raise FileFailure("INVALID_PATH", "it is the source, under another name", destination)
    make_directories(parent + "/")
    try:
        os.rename(source, entry)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(source, status, parent, name)
        remove(source, recursive=True)


def _copy(source: str, status: os.stat_result, parent: str, name: str) -> None:
    """The copy gets its name only when it is whole."""
    # Here, so that a plain rename does not pay for tarfile.
    from sandkeeper_guest.files.packing import member_at, members_below
    from sandkeeper_guest.files.unpacking import Extraction

    temporary = temporary_name()
    copy = os.path.join(parent, temporary)
    try:
        with open_directory(parent) as directory:
            extraction = Extraction(directory, parent)
            for entry, content in member_at(source, None, status, temporary):
                extraction.add(entry, content)
            for entry, content in members_below(source) if stat.S_ISDIR(status.st_mode) else ():
                entry.name = f"{temporary}/{entry.name}"
                extraction.add(entry, content)
            extraction.finish()
        if not os.path.lexists(copy):
            raise FileFailure("NOT_REGULAR_FILE", "a socket or a device cannot move to another file system")
        os.rename(copy, os.path.join(parent, name))
    finally:
        if os.path.lexists(copy):
            remove(copy, recursive=True)
