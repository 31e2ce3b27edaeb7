"""The layers in which a guest saves a Pod's files, restored over an image that has a volume mounted in it."""

import io
import os
import re
import stat

from sandkeeper_guest.files.failures import FileFailure
from sandkeeper_guest.layers import records, restoring, saving
from sandkeeper_guest.layers.mounts import LeftOut
from tests.fuzz.destinations import destination, fingerprint

_OWNER = b"%d %d" % (os.getuid(), os.getgid())
DIRECTORY, FILE, SYMLINK, FIFO = (
    b" %d %s 1 0 0 " % (kind | 0o755, _OWNER)
    for kind in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)
)
ROOT, END = b"1 =" + DIRECTORY, b" 2 = "
# A word is a number or, after `=`, a field. They are written with right checksums, unless `!` comes first.
SEEDS = [
    ROOT + b"4 =a" + FILE + b"0 9 =abc 2 = 3 =old 4 =p" + FIFO + b"0 0" + END,
    ROOT + b"1 =d" + DIRECTORY + b"4 =a" + FILE + b"7 1 =x 0 =" + END + b"5 =b 7" + END,
    ROOT + b"4 =d" + SYMLINK + b"0 =@ 1 =out" + DIRECTORY + b"4 =kept" + FILE + b"0 0 =" + END + END,
    ROOT + b"1 =mnt" + DIRECTORY + b"1 =volume" + DIRECTORY + b"4 =kept" + FILE + b"0 1 =x 0 =" + 3 * END,
    ROOT + b"4 =a %d %s 1 0 1 =user.a =b 0 0 =" % (stat.S_IFREG | 0o644, _OWNER) + END,
]
TOKENS = [DIRECTORY, FILE, SYMLINK, FIFO, END, b"=..", b"=@", b"=mnt", b"=volume", b"=out", b"-1", b"9" * 18]
LEFT_OUT = LeftOut(["/mnt/volume"])


def check(data):
    with destination() as (target, outside):
        layer = _layer(data.replace(b"@", bytes(outside)))
        volume = target / "mnt/volume"
        volume.mkdir(parents=True)
        for path in (volume / "kept", target / "old"):
            path.write_text("old")
        (target / "out").symlink_to(outside)
        for path in (volume, volume / "kept"):
            os.utime(path, (5, 5))
        before = fingerprint(volume, volume / "kept")
        accepted = _restore(target, layer)
        assert fingerprint(volume, volume / "kept") == before, "the volume has changed"
        return accepted


def _restore(root, layer):
    try:
        restoring.restore(str(root), io.BytesIO(layer), LEFT_OUT, None)
    except (FileFailure, OSError, ValueError, OverflowError):  # The guest reports each as a damaged layer.
        return False
    saving.save(str(root), io.BytesIO(), 0, LEFT_OUT, None)  # What was restored can be saved again.
    return True


def _layer(description):
    layer = io.BytesIO()
    writer = records.Writer(layer)
    if description.startswith(b"!"):
        return layer.getvalue() + description[1:]
    for word in description.split():
        if re.fullmatch(rb"-?\d{1,18}", word):
            writer.numbers(int(word))
        else:
            writer.field(word[1:])
    writer.finish()
    return layer.getvalue()
