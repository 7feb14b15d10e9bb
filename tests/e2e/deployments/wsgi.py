"""It uses the engine as it loads, so that under --preload there is state for a fork to spoil."""

from django.core.wsgi import get_wsgi_application
from django.db import connections

application = get_wsgi_application()

from .workflows import double  # noqa: E402

assert double.using(delay=0.1).start(1).result(30) == 2
connections.close_all()
