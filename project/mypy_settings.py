"""The settings as mypy's Django plugin imports them: it never connects, so no server starts."""

import os

os.environ.setdefault("DATABASE_URL", "postgresql:///unused")

from project.settings import *  # noqa: F403
