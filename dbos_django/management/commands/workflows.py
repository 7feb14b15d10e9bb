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
from ...inspection import clock
from ..workflows import SUBCOMMANDS
from ..workflows.base import Output
from ..workflows.terminal import printable


def _as_typed(action: argparse.Action, value: Any) -> Any:
    """``call_command`` passes its keywords on unparsed, so they get the form of a command line."""
    if action.nargs == 0 or action.type is not None or isinstance(value, bool):
        return value
    values = value if isinstance(value, list | tuple) else [value]
    words = [f"{v.total_seconds():f}s" if isinstance(v, timedelta) else str(v) for v in values]
    repeats = action.nargs == "*" or isinstance(action, argparse._AppendAction)
    return words if repeats else ",".join(words)


def _parse_mixed(plain: argparse.ArgumentParser, args: list[str], namespace: Any) -> Any:
    """Lets arguments follow options. That mode of argparse would lose a leading ``--``."""
    parse = plain.parse_known_args if "--" in args else plain.parse_known_intermixed_args
    return parse(args, namespace)


class Command(BaseCommand):
    help = "Inspects and manages workflows."
    # A probe runs this every few seconds, and the project's other checks are not its concern.
    requires_system_checks = ["dbos"]

    def add_arguments(self, parser: CommandParser) -> None:
        subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        self._parsers: dict[str, argparse.ArgumentParser] = {}
        for subcommand in SUBCOMMANDS:
            text = subcommand.__doc__
            # With abbreviations, "resume --to x" would change its meaning as options are added.
            own = self._parsers[subcommand.name] = subparsers.add_parser(
                subcommand.name, help=text, description=text, allow_abbrev=False
            )
            own.add_argument("--json", action="store_true", help="Print JSON.")
            subcommand.add_arguments(own)
            # Django's own options, which people put at the end of the line.
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            own.add_argument("-v", "--verbosity", type=int, **hidden)
            for flag in ("--settings", "--pythonpath"):
                own.add_argument(flag, **hidden)
            for flag in ("--traceback", "--no-color", "--skip-checks"):
                own.add_argument(flag, action="store_true", **hidden)
            own.parse_known_args = partial(_parse_mixed, copy(own))  # type: ignore[method-assign]

    def handle(self, *args: Any, **options: Any) -> None:
        for action in self._parsers[options["subcommand"]]._actions:
            if options.get(action.dest) is not None:
                options[action.dest] = _as_typed(action, options[action.dest])
        output = self._run(argparse.Namespace(**options))
        if options["json"]:
            lines = [json.dumps(output.data, cls=DjangoJSONEncoder, indent=2)]
        else:
            lines = [printable(line) for line in output.lines]
        if lines:
            with suppress(BrokenPipeError):
                self.stdout.write("\n".join(lines))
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
            cause = printable(str(error).strip().partition("\n")[0])
            raise CommandError(f"The database cannot be used: {cause}") from error
