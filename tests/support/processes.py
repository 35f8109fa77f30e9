"""The processes behind a server."""

from contextlib import suppress

import psutil

from tests.support.servers import wait_until


def descendants(pid, title=""):
    """Those that are alive and have `title` in their command line, oldest first."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()) and is_alive(process):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes):
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))
