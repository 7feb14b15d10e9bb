"""The manual: its examples run, what it links to or names exists, and its reference is complete.

A page's ``python`` blocks run in order, as one module, in a transaction that is rolled back. Then
the ``test_`` functions that they define are called. Two HTML comments change that:

- ``<!-- fragment -->`` before a block: it is only compiled.
- ``<!-- run``, lines of Python, ``-->``: a block that readers do not see, for stand-ins and checks.
"""

import inspect
import multiprocessing
import re
import sys
import textwrap
from types import ModuleType
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pytest
from django.db import connection, connections, models, transaction

import dbos_django as dbos
from dbos_django import conf, signals, testing
from dbos_django.db.django_connection import atomic_like_test_case
from dbos_django.engine import definitions
from dbos_django.features import steps, workflows
from dbos_django.features.fork import restart_points
from dbos_django.features.queues import limits
from dbos_django.features.schedules import declaring
from dbos_django.inspection import filters
from tests.support.manual import PAGES, ROOT, anchors, blocks, code_spans, links

# test_tutorial.py follows the tutorial in a project of its own.
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page.stem != "tutorial" and any(block.language == "python" for block in blocks(page))
]


def stand_ins():
    """The names that every page can use."""

    class Order(models.Model):
        email = models.EmailField(default="ann@example.com")
        total = models.DecimalField(max_digits=10, decimal_places=2, default=25)
        status = models.TextField(default="placed")

        class Meta:
            app_label = "app"

    with connection.schema_editor() as editor:
        editor.create_model(Order)
    order = Order.objects.create()
    return {"dbos": dbos, "testing": testing, "Mock": Mock, "Order": Order, "order": order}


def forget_the_shop_and_the_tests():
    """A page may use any name, and only its own schedules fire."""
    for name, definition in list(definitions.workflows.items()):
        if not definition.origin.startswith("dbos_django."):
            del definitions.workflows[name]
    definitions.queues.clear()
    declaring.declared.clear()


def run_examples(page):
    forget_the_shop_and_the_tests()
    module = sys.modules["example"] = ModuleType("example")
    with atomic_like_test_case(connection):
        vars(module).update(stand_ins())
        for block in blocks(page):
            if block.language != "python":
                continue
            # The padding makes a traceback show the page's own lines.
            if block.is_fragment:
                body = textwrap.indent(block.text, " ") + " pass"
                compile("\n" * (block.offset - 1) + f"async def _():\n{body}", page, "exec")
            else:
                exec(compile("\n" * block.offset + block.text, page, "exec"), vars(module))
        for name, test in list(vars(module).items()):
            if name.startswith("test_"):
                with atomic_like_test_case(connection):
                    test()
                    transaction.set_rollback(True)
        transaction.set_rollback(True)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run(transactional_db, page):
    # In a fork, since examples register workflows, schedules and receivers for good.
    connections.close_all()
    process = multiprocessing.get_context("fork").Process(target=run_examples, args=[page])
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0, f"An example in {page.name} failed: see the captured stderr."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        if target.suffix == ".md" and target.exists() and link.fragment:
            return link.fragment in anchors(target)
        return target.exists()

    relative = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(link)] == []


#: These pages describe the source, so every file and identifier in them is ours, not a user's.
ABOUT_THE_SOURCE = [ROOT / "CONTRIBUTING.md", ROOT / "docs/architecture.md"]


def named_paths(page):
    """Paths in backticks, and the tests and modules that the page's commands run."""
    for span in code_spans(page):
        is_path = re.fullmatch(r"[\w.][\w./-]*(/|\.(py|md|toml|sql))|\.ci/\w+", span)
        if is_path and ("/" in span or page in ABOUT_THE_SOURCE):
            yield span
    text = page.read_text()
    yield from re.findall(r"\btests/[\w/]+\.py", text)
    for module in re.findall(r"python -m ((?:tests|benchmarks)[\w.]*)", text):
        path = module.replace(".", "/")
        yield f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py"


def named_tests(page):
    """Each as a file and a function, from pytest's form or the short one in guarantees.md."""
    yield from re.findall(r"\b(tests/[\w/]+\.py)::(\w+)", page.read_text())
    for span in code_spans(page):
        if short := re.fullmatch(r"([\w/]+)/(\w+): (\w+)", span):
            yield f"tests/{short[1]}/test_{short[2]}.py", f"test_{short[3]}"


def test_the_paths_that_the_manual_names_exist():
    named = {(page.name, path) for page in PAGES for path in named_paths(page)}
    assert ("architecture.md", "engine/operations.py") in named
    assert [
        (page, path)
        for page, path in sorted(named)
        if not any((base / path).exists() for base in (ROOT, ROOT / "dbos_django"))
    ] == []


def test_the_tests_that_the_manual_names_exist():
    def exists(path, name):
        return (ROOT / path).exists() and f"def {name}(" in (ROOT / path).read_text()

    named = {page.name: list(named_tests(page)) for page in PAGES}
    assert named["guarantees.md"]
    assert named["CONTRIBUTING.md"]
    assert [test for tests in named.values() for test in tests if not exists(*test)] == []


@pytest.mark.parametrize("page", ABOUT_THE_SOURCE, ids=lambda page: page.stem)
def test_the_identifiers_that_a_page_about_the_source_names_exist(page):
    sources = [path.read_text() for path in ROOT.glob("dbos_django/**/*.py")]
    examples = [block.text for block in blocks(page)]
    words = set(re.findall(r"\w+", " ".join(sources + examples)))
    words |= {word.removeprefix("dbos_") for word in words}  # Tables are listed without it.
    assert [span for span in code_spans(page) if span.isidentifier() and span not in words] == []


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def test_the_reference_has_every_public_name():
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))
    listed = set(re.findall(r"\w+", code))
    calls = [
        getattr(module, name)
        for module in (dbos, dbos.queues, dbos.schedules, testing)
        for name in getattr(module, "__all__", public(module))
    ]
    calls = [call for call in calls if inspect.isfunction(call) and is_a_call(call)]
    options = [
        limits.Limits,
        filters.Filters,
        declaring.Policies,
        restart_points.RerunOptions,
        steps.StepOptions,
        workflows.StartOptions,
        workflows.WorkflowOptions,
    ]
    names = {
        *dbos.__all__,
        *testing.__all__,
        *conf.KEYS,
        *dbos.Status,
        *public(dbos.Handle),
        *public(dbos.current()),
        *(call.__name__ for call in calls),
        *(
            parameter.name
            for call in calls
            for parameter in inspect.signature(call).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ),
        *(name for kind in options for name in kind.__annotations__),
        *(name for name in public(signals) if isinstance(getattr(signals, name), signals.Signal)),
    }
    twins = {f"a{name}" for name in names} - set(dbos.__all__)
    assert names - twins - listed == set()


def is_a_call(function):
    """As opposed to what ``dbos.queues`` and ``dbos.schedules`` import for their own use."""
    name = function.__name__
    return name in (*dbos.__all__, *testing.__all__) or hasattr(function, "__signature__")
