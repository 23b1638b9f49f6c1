"""Stands in for a pair of Unix datagram sockets, either of which could be aimed at any socket on the host.

A pair of sequenced-packet sockets keeps messages apart too, and each reaches only the other.
"""

import errno
import os
import socket
import struct

from ctxboxd.launcher import loopback
from ctxboxd.launcher.writes.calls import WaitingCall


def answer_datagram_pair(call: WaitingCall, family: int, flags: int, out: int) -> None:
    if family & 0xFFFFFFFF != socket.AF_UNIX:
        call.answer(-errno.EOPNOTSUPP)
        return
    try:
        first, second = loopback.pair_in(call.pid, socket.SOCK_SEQPACKET | flags & os.O_NONBLOCK)
        with first, second:
            numbers = [call.hand_over(end.fileno(), flags, is_followed=False) for end in (first, second)]
        call.write(out, struct.pack("=2i", *numbers))
    except OSError as error:
        call.answer(-(error.errno or errno.EIO))
    else:
        call.answer(0)
