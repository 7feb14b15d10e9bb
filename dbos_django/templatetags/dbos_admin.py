"""Exposes the admin's template tags, but only if the admin is installed.

Django imports every tag library, even in a project that has no admin.
"""

from django.apps import apps

if apps.is_installed("django.contrib.admin"):
    from ..admin.template_tags import register  # noqa: F401
