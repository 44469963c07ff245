"""Run as a script in HAProxy's place. It becomes HAProxy, but one that dies with the actor that started it."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    extra_config, *command = sys.argv[1:]
    place = command.index("-f") + 2  # after Serve's own file, whose global section must come first
    os.execv(command[0], [*command[:place], "-f", extra_config, *command[place:]])
