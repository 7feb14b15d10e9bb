#!/usr/bin/env python3
"""Set up a virtual environment and Postgres, then run the example shop or the tests."""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
REQUIREMENTS = ROOT / "requirements.txt"
# Another name lets two versions of Python keep an environment each.
VENV = ROOT / os.environ.get("VENV_DIR", ".venv")
PYTHON = VENV / "bin" / "python"


def build_environment() -> None:
    """Make .venv anew, unless it was built here from these requirements by this Python."""
    import fcntl  # Not at the top, so that on Windows main() can say what is wrong.

    stamp = VENV / "built-from"
    with REQUIREMENTS.open("rb") as requirements:
        fcntl.flock(requirements, fcntl.LOCK_EX)  # Two commands may be started together.
        wanted = hashlib.sha256(requirements.read() + bytes(ROOT) + sys.version.encode()).digest()
        if stamp.exists() and stamp.read_bytes() == wanted:
            return
        print(f"Installing requirements.txt into {VENV.name} ...", flush=True)
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"]
        if subprocess.call([PYTHON, *install, REQUIREMENTS]):
            sys.exit("pip could not install requirements.txt. Fix its error above and run again.")
        stamp.write_bytes(wanted)  # Last, so that an interrupted install starts over.


def become(*args: str) -> NoReturn:
    """Replace this process with the environment's Python, which then gets the signals itself."""
    build_environment()
    os.chdir(ROOT)
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    os.environ.pop("VENV_DIR", None)
    os.environ.pop("DJANGO_SETTINGS_MODULE", None)  # Another project's would win over ours.
    os.execv(PYTHON, [str(PYTHON), *args])  # noqa: S606


def port(text: str) -> int:
    if not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError("a port is a number from 1 to 65535")
    return int(text)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This needs Python 3.11 or newer. Run it with one: python3.11 run.py ...")
    if not hasattr(os, "fork"):
        sys.exit("The shop and the tests run workers, which need fork. On Windows, use WSL.")

    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run the shop and a worker until Ctrl-C")
    demo.add_argument("--port", type=port, default=8000, help="on 127.0.0.1 (default: 8000)")
    commands.add_parser("test", add_help=False, help="run the tests; arguments go to pytest")
    commands.add_parser("install", help="only set up the virtual environment")

    if sys.argv[1:2] == ["test"]:
        # Parallel tests each run several workers, so they get a roomier server of their own.
        os.environ.setdefault("POSTGRES_DIR", str(ROOT / ".data" / "postgres-tests"))
        os.environ.setdefault("POSTGRES_MAX_CONNECTIONS", "500")
        become("-m", "pytest", *(sys.argv[2:] or ["--numprocesses=auto", "--maxprocesses=3"]))
    options = parser.parse_args()
    if options.command == "demo":
        become("manage.py", "demo", f"--port={options.port}")
    build_environment()


if __name__ == "__main__":
    main()
