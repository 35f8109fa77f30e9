"""Tests and measures the CUDA back end on a host with no network."""

import argparse
import sys
from pathlib import Path

from tests.gpu_host import stages, wheels


def main():
    parser = argparse.ArgumentParser("python3 -m tests.gpu_host", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    gather = commands.add_parser("gather", help=f"With a network: fill {wheels.FOLDER.name}/.")
    gather.add_argument("--python-version", default="3.12", help="The host's. By default 3.12.")
    gather.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    run = commands.add_parser("run", help="On the host: run the stages.")
    run.add_argument("logs", type=Path, help="The folder for the logs.")
    run.add_argument("stages", nargs="*", help=f"By default all: {', '.join(stages.STAGES)}.")
    run.add_argument("--rehearse", action="store_true", help="Use Triton's interpreter.")
    given = parser.parse_args()
    if given.command == "gather":
        return wheels.gather(given.python_version, given.machine)
    if unknown := [name for name in given.stages if name not in stages.STAGES]:
        run.error(f"{unknown[0]} is not one of {', '.join(stages.STAGES)}.")
    chosen = {name: stages.STAGES[name] for name in given.stages} or stages.STAGES
    try:
        return stages.Run(given.logs, is_rehearsal=given.rehearse).all(chosen)
    except OSError as error:
        return str(error)


sys.exit(main())
