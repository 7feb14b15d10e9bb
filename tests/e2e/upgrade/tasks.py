from tests.e2e.upgrade.workflows import record, wait_for_the_upgrade

try:
    from django.tasks import task
except ImportError:
    from django_tasks import task


@task
def add(a, b):
    return a + b


@task
def slow_add(a, b):
    record("begun")
    wait_for_the_upgrade()
    return a + b


@task
def fail():
    raise ValueError("no")


def report(ids):
    for result in map(add.get_backend().get_result, ids):
        failed = result.status == "FAILED"
        print(
            result.status, result.errors[0].exception_class_path if failed else result.return_value
        )
