#!/usr/bin/env python3
"""Django's command line for the example shop."""

import os
import sys

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "project.settings")
    try:
        from django.core.management import execute_from_command_line
    except ModuleNotFoundError:
        sys.exit(
            "Django is not installed in this Python. "
            "Run `python3 run.py demo` once, then `source .venv/bin/activate`."
        )
    execute_from_command_line(sys.argv)
