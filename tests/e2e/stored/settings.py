import json
import os

globals().update(json.loads(os.environ["STORED_SETTINGS"]))
INSTALLED_APPS = ["dbos_django", "tests.app", "tests.e2e.stored"]
