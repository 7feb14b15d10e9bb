"""Configures the inbox app."""

from django.apps import AppConfig
from django.utils.translation import gettext_lazy


class InboxConfig(AppConfig):
    """The app's configuration, which registers its mail jobs, chores, checks and redaction."""

    name = "dbos_django.inbox"
    label = "dbos_inbox"
    verbose_name = gettext_lazy("Inbox")

    def ready(self) -> None:
        from ..features.chores import chores
        from ..features.redaction.payloads import clearers
        from . import checks, mail, redaction, tidying  # noqa: F401

        chores.extend(chore for chore in tidying.CHORES if chore not in chores)
        if redaction.clear not in clearers:
            clearers.append(redaction.clear)
