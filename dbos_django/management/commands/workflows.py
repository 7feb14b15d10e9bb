"""Defines ``manage.py workflows``. Its subcommands are in ``management.workflows``."""

import argparse
import json
from contextlib import suppress
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error as DatabaseError

from ...errors import InvalidArgument, WorkflowError
from ...failures import first_line
from ...inspection import clock
from ..workflows import SUBCOMMANDS
from ..workflows.base import Output
from ..workflows.terminal import encodable, printable


def _as_command_line_value(action: argparse.Action, value: Any) -> Any:
    """Converts a keyword given to ``call_command`` to what argparse would have produced.

    Django passes keywords on unparsed, so ``status="failed"`` would not arrive as a list.
    """
    if action.nargs == 0 or action.type is not None or isinstance(value, bool):
        return value
    values = value if isinstance(value, list | tuple) else [value]
    words = [f"{v.total_seconds():f}s" if isinstance(v, timedelta) else str(v) for v in values]
    repeats = action.nargs == "*" or isinstance(action, argparse._AppendAction)
    return words if repeats else ",".join(words)


def _parse_intermixed(plain: argparse.ArgumentParser, args: list[str], namespace: Any) -> Any:
    """Allows positional arguments after options, which argparse cannot do for a subparser.

    Intermixed parsing would drop a leading ``--``, so a line that has one is parsed normally.
    """
    parse = plain.parse_known_args if "--" in args else plain.parse_known_intermixed_args
    return parse(args, namespace)


class Command(BaseCommand):
    """This command runs one subcommand, and prints its output as text or as JSON."""

    help = "Inspects and manages workflows."
    # A health probe runs this command every few seconds, so skip the project's other checks.
    requires_system_checks = ["dbos"]

    def add_arguments(self, parser: CommandParser) -> None:
        subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        self._parsers: dict[str, argparse.ArgumentParser] = {}
        for subcommand in SUBCOMMANDS:
            text = subcommand.__doc__
            # With abbreviations, "resume --to x" would change its meaning as options are added.
            subparser = self._parsers[subcommand.name] = subparsers.add_parser(
                subcommand.name, help=text, description=text, allow_abbrev=False
            )
            subparser.add_argument("--json", action="store_true", help="Print JSON.")
            subcommand.add_arguments(subparser)
            # Accept Django's own options after the subcommand too.
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            subparser.add_argument("-v", "--verbosity", type=int, **hidden)
            for flag in ("--settings", "--pythonpath"):
                subparser.add_argument(flag, **hidden)
            for flag in ("--traceback", "--no-color", "--skip-checks"):
                subparser.add_argument(flag, action="store_true", **hidden)
            subparser.parse_known_args = partial(_parse_intermixed, copy(subparser))  # type: ignore[method-assign]

    def handle(self, *args: Any, **options: Any) -> None:
        for action in self._parsers[options["subcommand"]]._actions:
            if options.get(action.dest) is not None:
                options[action.dest] = _as_command_line_value(action, options[action.dest])
        output = self._run(argparse.Namespace(**options))
        if options["json"]:
            lines = [json.dumps(output.data, cls=DjangoJSONEncoder, indent=2)]
        else:
            lines = [printable(line) for line in output.lines]
        if lines:
            with suppress(BrokenPipeError):
                self.stdout.write(encodable("\n".join(lines), self.stdout))
                self.stdout.flush()
        if output.failure is not None:
            raise CommandError(printable(output.failure))

    def _run(self, options: argparse.Namespace) -> Output:
        def progress(line: str) -> None:
            if options.verbosity:
                self.stderr.write(printable(line), style_func=str)

        subcommand = next(each for each in SUBCOMMANDS if each.name == options.subcommand)
        try:
            # Unlike an ORM query, this raises a clear error if the app has not been migrated.
            clock.now()
            return subcommand.run(options, progress)
        except WorkflowError as error:
            code = 2 if isinstance(error, InvalidArgument) else 1
            raise CommandError(printable(str(error)), returncode=code) from error
        except (DatabaseError, psycopg.Error) as error:
            cause = printable(first_line(error))
            raise CommandError(f"The database cannot be used: {cause}") from error
