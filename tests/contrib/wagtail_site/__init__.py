"""A Wagtail project whose tasks run on our backend."""
