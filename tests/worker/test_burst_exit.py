from dbos_django.models import Worker


def test_a_burst_ends_after_waiting_to_see_that_a_dead_worker_left_no_work(start_worker):
    start_worker().kill()
    assert start_worker("--burst").wait() == 0
    assert not Worker.objects.exists()
