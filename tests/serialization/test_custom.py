"""A project's own serializer around the stored text."""

import base64
import zlib
from decimal import Decimal

import pytest

from dbos_django import serialization as s
from dbos_django.errors import SerializationError


class Zipped:
    name = "zipped"

    def encode(self, text):
        return base64.b64encode(zlib.compress(text.encode())).decode()

    def decode(self, text):
        return zlib.decompress(base64.b64decode(text)).decode()


class Binary(Zipped):
    def encode(self, text):
        return "\0" + text


class Impostor(Zipped):
    name = s.PORTABLE


class OneWay(Zipped):
    def decode(self, text):
        raise KeyError("no key")


def test_a_custom_serializer_wraps_values_and_errors(settings):
    before = s.dump((1,))
    settings.DBOS = {"SERIALIZER": f"{__name__}.Zipped"}
    payload, loaded = s.round_trip({"secret": Decimal(1), "__dbos__": 1})
    assert (payload.format, loaded) == ("zipped", {"secret": Decimal(1), "__dbos__": 1})
    assert "secret" not in payload.text
    assert "secret" in s.preview(*payload, 100)
    assert s.load(*before) == (1,)
    error = s.dump_error(KeyError("secret"))
    assert (error.format, s.load_error(*error).args) == ("zipped", ("secret",))
    assert s.dump_error(KeyError(), builtin=True).format == s.PORTABLE


@pytest.mark.parametrize(
    ("name", "message"),
    [("Binary", "base64"), ("Impostor", "name of its own"), ("OneWay", "would not load again")],
)
def test_a_faulty_serializer_is_refused(settings, name, message):
    settings.DBOS = {"SERIALIZER": f"{__name__}.{name}"}
    with pytest.raises(SerializationError, match=message):
        s.dump(1)


def test_a_failed_serializer_records_the_class_but_no_secret(settings):
    settings.DBOS = {"SERIALIZER": f"{__name__}.Binary"}
    payload = s.dump_error(KeyError("secret"))
    assert "secret" not in payload.text
    assert isinstance(s.load_error(*payload), KeyError)
