"""A small project that tests deploy for real: its own settings, and a process for each part."""
