"""G12: a programming error compensates nothing, and the workflow continues after a fix."""

import asyncio

import django.conf
import pytest

import dbos_django as dbos
from dbos_django import signals, testing
from dbos_django.models import OperationOutput, WorkflowOutput, WorkflowStatus
from tests.support.common import book, mark, marks, note, result, row, step_names, wait_until
from tests.support.lifecycle import deploy, own_registry  # noqa: F401

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("own_registry")]

NAME = "bugs.checkout"
checkout = dbos.named(NAME)


@pytest.fixture
def release(settings):
    """Stands for a deploy that changes what ``ship`` does."""
    settings.RELEASE = "broken"
    return lambda name: setattr(settings, "RELEASE", name)


@dbos.step(name="ship")
def ship(parcel="parcel"):
    mark(f"shipping {parcel}", dbos.current().idempotency_key)
    return parcel.uper() if django.conf.settings.RELEASE.startswith("broken") else parcel.upper()


def charge():
    dbos.compensate(book, "refunded")
    book("charged")


def sound():
    charge()
    return note("shipped", dbos.recv()["amount"])


def misspelt():
    charge()
    return note("shipped", dbos.recv()["amont"])


def shipping():
    charge()
    return ship()


def is_blocked(handle):
    return (row(handle).status, row(handle).reason) == ("SUSPENDED", "blocked")


def ran(code, **options):
    deploy(NAME, code, **options)
    handle = checkout.start()
    testing.drain(raise_bugs=False)
    return handle


def test_a_typo_in_a_body_waits_for_the_rollback_and_then_ships(start_worker):
    old = start_worker(prepare=lambda: deploy(NAME, sound))
    handle = checkout.start()
    wait_until(lambda: row(handle).reason == "waiting")
    old.stop()
    bad = start_worker(prepare=lambda: deploy(NAME, misspelt))
    dbos.send(handle.id, {"amount": 7})
    wait_until(lambda: is_blocked(handle))
    wait_until(lambda: "KeyError: 'amont'" in bad.log)
    assert "ERROR" in bad.log
    assert "is blocked: raised KeyError in its body" in bad.log
    assert "amont" in WorkflowOutput.objects.get(pk=handle.id).error
    assert "amont" not in handle.why()  # That needs no permission to see payloads.

    start_worker(prepare=lambda: deploy(NAME, sound))
    assert result(handle) == 7
    assert (len(marks("charged")), marks("refunded"), marks("shipped")) == (1, [], [7])
    assert (row(handle).error_type, row(handle).undo_id) == (None, None)


def test_a_typo_in_a_step_runs_once_for_each_release_with_one_key(start_worker, release):
    deploy(NAME, shipping)
    first = start_worker()
    handle = checkout.start()
    wait_until(lambda: is_blocked(handle))
    assert (row(handle).error_type, row(handle).failed_step) == ("AttributeError", "ship")

    # Workers with the same code, running or new, leave it alone. A burst runs all that it can.
    first.stop()
    assert start_worker("--burst").wait() == 0
    assert len(marks("shipping parcel")) == 1

    start_worker()
    release("broken too")
    start_worker()
    wait_until(lambda: len(row(handle).blocked_by) == 2 and is_blocked(handle))
    assert start_worker("--burst").wait() == 0
    assert len(marks("shipping parcel")) == 2

    release("mended")
    start_worker()
    assert result(handle) == "PARCEL"
    keys = marks("shipping parcel")
    assert (len(keys), len(set(keys)), marks("refunded")) == (3, 1, [])


@pytest.mark.parametrize("kind", dbos.CODE_ERRORS)
def test_each_code_error_blocks_a_saga_and_fails_any_other_workflow(kind):
    def plain():
        raise kind("bug")

    def saga():
        charge()
        plain()

    assert ran(plain).status() == "ERROR"
    assert is_blocked(ran(saga))
    assert marks("refunded") == []


def test_a_bug_in_a_task_group_is_a_bug():
    @dbos.step
    async def grouped():
        async def typo():
            return {}["key"]

        async with asyncio.TaskGroup() as group:
            group.create_task(typo())

    assert is_blocked(ran(lambda: (charge(), grouped())))


@pytest.mark.parametrize(
    ("pause_on", "error", "blocks"),
    [
        ((), KeyError, False),
        (dbos.CODE_ERRORS, ValueError, False),
        (OSError, FileNotFoundError, True),
        ([OSError], KeyError, False),
    ],
)
def test_pause_on_says_what_a_bug_is(pause_on, error, blocks):
    def saga():
        charge()
        raise error

    assert is_blocked(ran(saga, pause_on=pause_on)) == blocks
    assert len(marks("refunded")) == (not blocks)


@pytest.mark.parametrize("given", ["KeyError", None, [KeyError()], int])
def test_pause_on_takes_only_exception_types(given):
    with pytest.raises(dbos.InvalidArgument, match="pause_on takes exception types"):
        deploy(NAME, sound, pause_on=given)


def test_a_code_error_that_the_body_catches_is_its_own_business(release):
    def careful():
        charge()
        try:
            ship()
        except AttributeError:
            return "by hand"

    assert ran(careful).result() == "by hand"


def test_cancelling_a_blocked_workflow_compensates(release):
    handle = ran(shipping)
    dbos.cancel(handle.id)
    testing.drain(raise_bugs=False)
    assert len(marks("refunded")) == 1


def test_it_is_reported_with_its_exception(release):
    heard = []

    def receiver(reason, exception, **kwargs):
        heard.append((reason, type(exception)))

    signals.workflow_blocked.connect(receiver)
    try:
        ran(shipping)
    finally:
        signals.workflow_blocked.disconnect(receiver)
    assert heard == [("raised AttributeError in the step ship", AttributeError)]


def test_a_test_gets_the_bug_that_blocks_its_workflow(release):
    with pytest.raises(AttributeError, match="uper"):
        testing.run(deploy(NAME, shipping))


def test_handlers_that_ran_for_the_bug_take_no_other_calls_place_or_key(release):
    @dbos.step(name="tell")
    def tell(what):
        mark("told", [what, dbos.current().idempotency_key])

    def tidy():
        charge()
        try:
            ship()
        except Exception:
            tell("failed")
            raise
        finally:
            tell("over")
        tell("shipped")
        dbos.sleep(60)

    handle = ran(tidy)
    release("mended")
    testing.advance(60, raise_bugs=False)
    assert handle.status() == "SUCCESS"
    told, keys = zip(*marks("told"), strict=True)
    assert (told, len(set(keys))) == (("failed", "over", "over", "shipped"), 4)
    testing.assert_replays(handle)


def test_a_typo_in_a_handler_does_not_repeat_the_step_that_it_handles():
    @dbos.step(name="pay")
    def pay():
        mark("paying")
        raise PermissionError

    def handling(key):
        def body():
            charge()
            try:
                pay()
            except PermissionError:
                note("declined")
                return {"mail": "sent"}[key]

        return body

    handle = ran(handling("mial"))
    assert is_blocked(handle)
    deploy(NAME, handling("mail"))
    dbos.resume(handle.id)
    testing.drain(raise_bugs=False)
    assert (handle.result(), len(marks("paying")), len(marks("declined"))) == ("sent", 1, 1)


def test_a_gathers_failures_run_again_and_its_successes_do_not(release):
    async def parcels():
        await dbos.acompensate(book, "refunded")
        return await asyncio.gather(ship("a"), note("packed", 1), ship("b"))

    handle = ran(parcels)
    assert step_names(handle) == ["DBOS.compensate", "note"]
    release("mended")
    testing.drain(raise_bugs=False)
    assert (handle.result(), marks("packed")) == (["A", 1, "B"], [1])


@dbos.workflow(name="bugs.courier")
def courier(depth=0):
    return courier(depth - 1) if depth else ship()


def test_a_descendants_bug_blocks_it_only_if_an_ancestor_has_something_to_compensate(
    start_worker, release
):
    deploy(NAME, lambda: (charge(), courier(1))[1])
    start_worker()
    saga, plain = checkout.using(id="saga").start(), courier.start(1)
    with pytest.raises(AttributeError):
        result(plain)
    blocked = WorkflowStatus.objects.filter(reason="blocked").values_list("pk", flat=True)
    assert list(wait_until(blocked.all)) == ["saga-3-1"]
    release("mended")
    start_worker()
    assert (result(saga), marks("refunded")) == ("PARCEL", [])


def test_a_bug_in_a_compensation_blocks_the_undo_until_it_is_mended(release):
    def failing():
        dbos.compensate(book, "released")
        dbos.compensate(ship, "back")
        raise ValueError

    undo = dbos.handle(f"{ran(failing).id}-undo")
    assert is_blocked(undo)
    release("mended")
    testing.drain(raise_bugs=False)
    assert (undo.status(), len(marks("released"))) == ("SUCCESS", 1)


def test_a_saga_whose_checkpoint_cannot_be_read_is_not_compensated():
    handle = ran(sound)
    OperationOutput.objects.filter(function_name="book").update(output="{")
    dbos.send(handle.id, {"amount": 1})
    testing.drain(raise_bugs=False)
    assert is_blocked(handle)
    assert marks("refunded") == []


def test_a_new_version_takes_over_what_the_old_one_is_blocked_on(settings, release):
    settings.DBOS = {"APP_VERSION": "1"}
    handle = ran(shipping)
    settings.DBOS = {"APP_VERSION": "2"}
    release("mended")
    testing.drain(raise_bugs=False)
    assert (handle.result(), row(handle).application_version) == ("PARCEL", "2")


def test_a_child_that_failed_before_there_was_anything_to_compensate_heals_too(release):
    def early():
        child = courier.start()
        dbos.sleep(60)
        charge()
        return child.result()

    handle = ran(early)
    testing.advance(60, raise_bugs=False)
    assert (is_blocked(handle), row(f"{handle.id}-1").status) == (True, "ERROR")
    release("mended")
    testing.drain(raise_bugs=False)
    assert (handle.result(), marks("refunded")) == ("PARCEL", [])


def test_a_rollback_heals_although_that_code_once_failed_further_back(release):
    @dbos.step(name="stage")
    def stage(broken_in):
        return {}["key"] if broken_in == django.conf.settings.RELEASE else broken_in

    def stages():
        charge()
        stage("first")
        dbos.sleep(60)
        return stage("second")

    release("first")
    handle = ran(stages)
    release("second")
    testing.advance(0, raise_bugs=False)
    testing.advance(60, raise_bugs=False)
    assert is_blocked(handle)
    release("first")
    testing.drain(raise_bugs=False)
    assert handle.status() == "SUCCESS"


def test_a_step_that_won_a_race_with_its_bug_runs_again(release):
    async def racing():
        await dbos.acompensate(book, "refunded")
        return (await dbos.aselect(ship("a")))[1]

    handle = ran(racing)
    assert is_blocked(handle)
    release("mended")
    testing.drain(raise_bugs=False)
    assert (handle.status(), marks("refunded")) == ("SUCCESS", [])


@dbos.step(name="stubborn", retries=1, retry_delay=60)
def stubborn():
    return ship()


def pausing():
    try:
        ship()
    finally:
        dbos.sleep(60)


@pytest.mark.parametrize("failing", [stubborn, pausing])
def test_two_broken_releases_do_not_take_turns_at_a_failure_that_suspends(release, failing):
    def serve(name):
        release(name)
        for _ in range(2):
            testing.drain(raise_bugs=False)
            testing.advance(60, raise_bugs=False)
        assert is_blocked(handle)
        return len(marks("shipping parcel"))

    handle = ran(lambda: (charge(), failing()))
    first, second = serve("broken"), serve("broken too")
    assert (second, serve("broken"), serve("broken too")) == (2 * first, second, second)


def test_a_fix_that_arrives_between_the_bug_and_the_block_heals(release):
    handle = ran(lambda: (charge(), pausing()))
    assert row(handle).reason == "waiting"
    release("mended")
    testing.advance(60, raise_bugs=False)  # The mended code replays the stored error.
    testing.advance(60, raise_bugs=False)
    testing.advance(60, raise_bugs=False)
    assert (handle.status(), marks("refunded")) == ("SUCCESS", [])
