"""``dbos.map``: runs a step or a workflow for each of many items, a limited number at a time.

``mapping`` has the call that a body makes. It creates a child for every item at once, and is not
woken until they are done. ``pacing`` has what workers do meanwhile: each time that an item ends,
they queue the next.
"""
