"""The requests whose answers the fault ``lose_answers`` loses."""

#: Requests whose answers are worth losing: each commits something that must not happen twice.
WORKERS_COMMITS = [
    (b"COMMIT", b"dbos_commit_with_checkpoints"),
    (b"COMMIT", b"faults_entry"),
    (b"COMMIT", b"dbos_send"),
    (b"COMMIT", b"dbos_start_"),
    (b"COMMIT", b"dbos_claim"),
    (b"COMMIT", b"dbos_take_wakeups"),
    (b"dbos_claim", b""),
    (b"dbos_send_in_batch", b""),
    (b"dbos_append_in_batch", b""),
    (b"dbos_start_child", b""),
    (b"dbos_start_local_child", b""),
    (b"dbos_write_child_results", b""),
    (b"dbos_write_steps", b""),
    (b"dbos_write_endings", b""),
    (b"dbos_write_suspensions", b""),
    (b"dbos_write_continuations", b""),
]
# A client's connection names its statements as a worker's does, once it has made enough calls.
CLIENTS_COMMITS = [
    (b"COMMIT", b"dbos"),
    *((b"dbos" + mark + name, b"") for mark in (b":", b"_") for name in (b"start_", b"send")),
]
#: How the names of the statements that are aimed at begin. A test checks that each one exists.
AIMED_AT = {
    text[5:].decode()
    for pair in WORKERS_COMMITS + CLIENTS_COMMITS
    for text in pair
    if text.startswith((b"dbos_", b"dbos:"))
}
