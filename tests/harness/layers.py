"""Image layers, written entry by entry, and the tree that an overlay of unpacked ones shows."""

import hashlib
import io
import subprocess
import tarfile


def entry(name, kind=tarfile.REGTYPE, data=b"", **attributes):
    member = tarfile.TarInfo(name)
    for attribute, value in ({"type": kind, "size": len(data), "mtime": 1_000_000} | attributes).items():
        setattr(member, attribute, value)
    return member, data


def file(name, data=b"", **attributes):
    return entry(name, data=data, **attributes)


def directory(name, mode=0o755, **attributes):
    return entry(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target, **attributes):
    return entry(name, tarfile.SYMTYPE, linkname=target, **attributes)


def hard_link(name, target, **attributes):
    return entry(name, tarfile.LNKTYPE, linkname=target, **attributes)


def layer(*entries):
    return written_by(lambda archive: _write(archive, entries))


def written_by(write):
    """The tar that a function such as `docker_images.write_debian` writes."""
    archive = io.BytesIO()
    write(archive)
    return archive.getvalue()


def _write(archive, entries):
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for member, data in entries:
            tar.addfile(member, io.BytesIO(data))


def _header(name, kind=tarfile.REGTYPE, data=b"", **attributes):
    """Unlike `layer`, it does not mind a size that is not the data's."""
    return entry(name, kind, data, **attributes)[0].tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512)


def _extended(records, kind=tarfile.XHDTYPE):
    return _header("extension", kind, records)


COSTLY_TARS = {
    name: _header("first", data=b"x") + headers + _header("last") + bytes(1024)
    for name, headers in {
        "a negative size": _header("back", size=-512),
        "a negative size in an extension": _extended(b"14 size=-1536\n"),
        "a size past any file's end": _header("far", b"Z", size=2**62),
        "a huge extension": _header("extension", tarfile.XHDTYPE, size=2**40),
        "extensions without end": _extended(b"6 a=b\n") * 2000,
        "an extension of digits": _extended(b"1" * 15_000),
        "records that overlap": _extended(b"2 " * 7000 + b"="),
        "many global records": _extended(b"".join(b"10 k%03d=v\n" % n for n in range(999)), tarfile.XGLTYPE),
    }.items()
}
"""Left to itself, `tarfile` loops on these, runs out of memory or stack, or takes quadratic time."""


def mounted(image, owner, options="ro"):
    """The `listing` of the image's overlay, with ids as a sandbox sees them. It needs root."""
    lower = ":".join(each.name for each in reversed(image.layers))
    script = f"""mount -t tmpfs tmpfs /mnt && mkdir /mnt/empty /mnt/root &&
        mount -t overlay overlay -o {options},lowerdir={lower}:/mnt/empty /mnt/root &&
        tar -C /mnt/root --numeric-owner --sort=name -c ."""
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], cwd=image.layers[0].parent, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return listing(done.stdout, lambda uid: _inside(uid, owner.uids), lambda gid: _inside(gid, owner.gids))


def _inside(number, ranges):
    [inside] = (first + number - host for first, host, count in ranges if host <= number < host + count)
    return inside


def listing(archive, uid=int, gid=int):
    """Each path's mode, owner and content. Long content is given as its hash."""
    found = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if member.isreg():
                content = tar.extractfile(member).read()
                content = content if len(content) < 100 else hashlib.sha256(content).hexdigest()
            elif member.islnk():
                content = f"= {member.linkname.removeprefix('./')}"
            else:
                content = f"-> {member.linkname}" if member.issym() else member.type
            found[member.name.removeprefix("./")] = (
                member.mode & 0o7777,
                uid(member.uid),
                gid(member.gid),
                content,
            )
    found.pop(".", None)
    return found
