"""Where the commands' logs go. As a library, samebit leaves that to its caller."""

import logging


def log_to_stderr(level: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("samebit").setLevel(level)
