"""Serves the tests' site under the admin theme and on the database that it is given.

A theme replaces the admin site when Django starts, so it needs a process of its own. That process
prints its port.
"""

import sys

from django.conf import settings
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

if __name__ == "__main__":
    theme, database = sys.argv[1:]
    settings.INSTALLED_APPS = [theme, *settings.INSTALLED_APPS]
    settings.DATABASES["default"]["NAME"] = database
    settings.JAZZMIN_SETTINGS = {"use_google_fonts_cdn": False}
    server = ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler)
    server.set_app(get_wsgi_application())

    import tests.support.admin  # noqa: F401

    print(server.server_port, flush=True)
    server.serve_forever()
