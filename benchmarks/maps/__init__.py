"""Measures how the time and the memory of ``dbos.map`` grow with its items."""
