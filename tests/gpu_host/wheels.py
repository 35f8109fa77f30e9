"""Gathers the wheels that the host lacks, and installs them there with samebit."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER, BUILD = ROOT / "wheelhouse", ROOT / "build" / "gpu-host"
SITE = BUILD / "site"
MAX_MIB = 64
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def gather(python_version, machine):
    """Returns an error message, or None."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        *project["dependency-groups"]["gpu-host"],
    ]
    tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 32))]
    target = [f"--python-version={python_version}", *(f"--platform={x}_{machine}" for x in tags)]
    with tempfile.TemporaryDirectory() as new:
        download = [*PIP, "download", "--quiet", "--only-binary=:all:", "--dest", new]
        if subprocess.call([*download, *target, *wanted]):
            return "pip could not download the wheels."
        if (size := sum(own.stat().st_size for own in Path(new).iterdir()) / 2**20) > MAX_MIB:
            return f"The wheels take {size:.0f} MiB, and the limit is {MAX_MIB}."
        shutil.rmtree(FOLDER, ignore_errors=True)  # pip refuses two versions of a package
        shutil.copytree(new, FOLDER)
    print(f"{FOLDER} has {size:.1f} MiB of wheels. Copy it to the host with the checkout.")
    return None


def install_commands():
    """They leave the host's own packages alone, and compile only what has changed."""
    install = [*PIP, "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    install += ["--root-user-action=ignore", "--upgrade", "--target", SITE]
    return [
        [*install, *sorted(FOLDER.glob("*.whl"))],
        [*install, "--no-build-isolation", f"--config-settings=build-dir={BUILD / 'cmake'}", ROOT],
    ]
