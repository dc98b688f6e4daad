"""Execute a command without pidfd_getfd, and with no capabilities but Docker's default ones."""

import ctypes
import os
import struct
import sys

libc = ctypes.CDLL(None)
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
for capability in range(41) if os.geteuid() == 0 else ():
    if not 0xA80425FB >> capability & 1:
        assert not libc.prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP
assert not libc.prctl(38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS
assert not libc.prctl(22, 2, program, 0, 0)  # PR_SET_SECCOMP
os.execvp(sys.argv[1], sys.argv[1:])
