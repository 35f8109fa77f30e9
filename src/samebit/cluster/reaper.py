"""A script that kills the processes that its arguments name, once its standard input closes."""

import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    processes = []  # each knows when it began, so one that has inherited its number is spared
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
