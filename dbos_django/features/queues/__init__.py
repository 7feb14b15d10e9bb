"""Queues: declaring them, changing them at run time, and claiming work from them."""
