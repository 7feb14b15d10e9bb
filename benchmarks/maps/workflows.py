"""A map whose items do nothing, so that only the engine is measured."""

import dbos_django as dbos


@dbos.step
def item(number: int) -> int:
    return number


@dbos.workflow
def mapping(count: int, concurrency: int | None) -> int:
    return sum(dbos.map(item, range(count), concurrency))
