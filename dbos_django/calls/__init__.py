"""The public calls, one module for each subject. ``dbos_django`` exports them."""
