"""Who is at the other end of a Unix socket."""

import sys
from _socket import socket


def peer_uid(connection: socket) -> int:
    if sys.platform == "darwin":
        credentials = connection.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED
    else:
        from _socket import SO_PEERCRED, SOL_SOCKET

        credentials = connection.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)
    # Both structures keep the uid in their second 32-bit field.
    return int.from_bytes(credentials[4:8], sys.byteorder)
