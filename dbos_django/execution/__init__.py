"""Running one workflow: replay, steps, waits, and the transactions behind them.

The logic is written once, as coroutines. An async workflow awaits them on an event loop. A sync
workflow drives them on its own thread, where they block instead of suspending (see ``call``).
"""
