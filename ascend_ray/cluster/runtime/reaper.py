"""Run as a script. When its standard input closes, it kills the listed processes and removes Ray's folder.

Ray's agents outlive a server that was killed outright.
"""

import contextlib
import shutil
import sys

import psutil

if __name__ == "__main__":
    folder, *pids = sys.argv[1:]
    processes = [process for process in psutil.process_iter() if str(process.pid) in pids]
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices a pid that has been reused
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
