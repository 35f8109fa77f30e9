"""A script that kills the children of a process's raylet, once its standard input closes.

It looks for them until it is sent something, since that process may end while Ray is starting.
"""

import sys
from contextlib import suppress
from select import select

import psutil

if __name__ == "__main__":
    # Each knows when it began, so a process that has inherited its number is spared.
    agents: set[psutil.Process] = set()
    has_started = False
    while not has_started:
        has_started = bool(select([sys.stdin], [], [], 0.05)[0])
        with suppress(psutil.Error):
            for child in psutil.Process(int(sys.argv[1])).children():
                agents.update(child.children() if child.name() == "raylet" else ())
    sys.stdin.read()
    for agent in agents:
        with suppress(psutil.Error):
            agent.kill()
