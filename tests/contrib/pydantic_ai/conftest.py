import pytest
from pydantic_ai import models


@pytest.fixture(autouse=True)
def _only_scripted_models(monkeypatch):
    monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", False)
