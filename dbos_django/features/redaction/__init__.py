"""Redaction: removing the payloads of ended workflows, while their record stays.

- ``redacting`` is the call. It chooses the workflows, and works through them in batches.
- ``holders`` finds the other workflows that need a workflow's result, or have a copy of it.
- ``payloads`` knows every column that can hold a payload, and overwrites it.
"""
