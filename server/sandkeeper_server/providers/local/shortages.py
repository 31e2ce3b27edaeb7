"""The errors by which the host says that it has run short, and what a caller is told of each."""

import errno

from sandkeeper_server.errors import Reason

SHORTAGES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), Reason.DISK_FULL),
    **dict.fromkeys((errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE), Reason.CAPACITY),
}
