"""What the agent in the guest sends to the host: a kind, a length and that many bytes."""

import struct

HEADER = struct.Struct("!cI")
STDOUT = b"o"
STDERR = b"e"
RESULTS = b"r"  # a piece of a tar archive
EXIT = b"x"  # the exit status in decimal; always the last frame
