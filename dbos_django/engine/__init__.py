"""Runs one workflow: replay, steps, waits, and the operations that features are built from.

The logic is written once, as coroutines. An async workflow awaits them on an event loop. A sync
workflow drives them on its own thread, where they block instead of suspending (see
``durable_call``).
"""
