"""Makes a form from a function's signature, for any page on which a user enters its arguments."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from inspect import Parameter
from typing import Any, NamedTuple

from django import forms
from django.db.models import Model
from django.utils.translation import gettext as _

from .. import signatures
from . import argument_types
from .argument_types import Choices, Type, name_of

_OMITTED = Parameter.empty


class Call(NamedTuple):
    """A call holds the arguments for a function."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class JsonField(forms.CharField):
    """This field takes JSON, and converts it to a type such as ``list[Decimal]`` or a dataclass."""

    def __init__(self, annotation: Any, choices: Choices, **options: Any) -> None:
        super().__init__(widget=forms.Textarea({"rows": 3}), **options)
        self._annotation, self._choices = annotation, choices

    def clean(self, value: Any) -> Any:
        if not (text := super().clean(value)):
            return _OMITTED
        try:
            return argument_types.from_json(json.loads(text), self._annotation, self._choices)
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(
                _("This is not JSON (%(error)s). Put plain text in double quotes."),
                params={"error": error},
            ) from None


class ArgumentsForm(forms.Form):
    """This form has a field for each of a function's parameters. ``call()`` returns the arguments.

    To edit stored arguments, pass them as ``given``. ``skip`` leaves out the first few parameters,
    such as the one that a schedule fills in. ``choices`` limits which model instances can be named.
    """

    prefix = "argument"

    def __init__(
        self,
        fn: Callable[..., Any],
        data: Any = None,
        *,
        given: Call | None = None,
        skip: int = 0,
        choices: Choices = lambda model: model._default_manager.all(),
    ) -> None:
        super().__init__(data)
        self._parameters = list(signatures.signature(fn).parameters.values())[skip:]
        self._types = {p.name: type_of(fn, p) for p in self._parameters}
        values = {} if given is None else self._by_name(given)
        #: The required parameters whose types no field can make. With any, the form is never valid.
        self.unsupported: list[str] = []
        for parameter in self._parameters:
            value = values.get(parameter.name, parameter.default)
            if field := self._field(parameter, value, choices):
                self.fields[parameter.name] = field
            elif self._is_required(parameter):
                kind = name_of(self._types[parameter.name].annotation)
                self.unsupported.append(f"{parameter.name}: {kind}")

    def _is_required(self, parameter: Parameter) -> bool:
        is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        is_optional = is_variadic or self._types[parameter.name].is_optional
        return parameter.default is Parameter.empty and not is_optional

    def _field(self, parameter: Parameter, value: Any, choices: Choices) -> forms.Field | None:
        annotation, is_optional = self._types[parameter.name]
        options: dict[str, Any] = {
            "label": parameter.name,
            "required": self._is_required(parameter),
            "help_text": _help(annotation),
        }
        has_value = value is not _OMITTED and value is not None
        if annotation is bool and not is_optional:
            options["required"] = False
            return forms.BooleanField(**options, initial=value is True)
        if make := argument_types.plain_field(annotation, choices):
            if annotation is str and "\n" in str(value):
                options["widget"] = forms.Textarea({"rows": 3})
            # A default may be a marker object, which only leaving the field empty can stand for.
            fits = has_value and type(value) is not object and not callable(value)
            return make(**options, initial=value if fits else None)
        if not argument_types.fits_json(annotation):
            return None
        if has_value:
            with suppress(TypeError, ValueError):
                options["initial"] = json.dumps(value, cls=argument_types.Encoder)
        options["help_text"] = _("%(type)s, as JSON") % {"type": name_of(annotation)}
        if annotation is Any:
            options["help_text"] = _('JSON, such as 7, "text" or {"id": 7}')
        return JsonField(annotation | None if is_optional else annotation, choices, **options)

    def clean(self) -> dict[str, Any]:
        if self.unsupported:
            raise forms.ValidationError(self.refusal)
        return self.cleaned_data

    @property
    def refusal(self) -> str:
        message = _("A form cannot supply these arguments: %(parameters)s.")
        return message % {"parameters": ", ".join(self.unsupported)}

    def _value(self, parameter: Parameter) -> Any:
        """An empty field means None if the type allows that, and otherwise "" or the default."""
        annotation, is_optional = self._types[parameter.name]
        field = self.fields.get(parameter.name)
        if field is None:
            return None if parameter.default is Parameter.empty and is_optional else _OMITTED
        value = self.cleaned_data[parameter.name]
        is_empty = value is _OMITTED if isinstance(field, JsonField) else value in (None, "")
        if not is_empty:
            # As in a call from code, a default is left out, and so is not stored.
            is_default = type(value) is type(parameter.default) and value == parameter.default
            return _OMITTED if is_default else value
        if is_optional and parameter.default is not None:
            return None
        return "" if annotation is str and field.initial else _OMITTED

    def _by_name(self, call: Call) -> Mapping[str, Any]:
        return inspect.Signature(self._parameters).bind_partial(*call.args, **call.kwargs).arguments

    def call(self, stored: Call | None = None) -> Call:
        """Returns the arguments of a valid form. They are positional wherever they can be.

        With ``stored``, those that the user has not changed are taken from there.
        """
        values = {p.name: self._value(p) for p in self._parameters}
        if stored is not None:
            kept = self._by_name(stored)
            values |= {name: kept.get(name, _OMITTED) for name in values.keys() - self.changed_data}
        positional = [p for p in self._parameters if p.kind <= Parameter.VAR_POSITIONAL]
        while positional and values[positional[-1].name] is _OMITTED:
            positional.pop()
        for parameter in positional:  # One that is left out before a given one gets its default.
            if values[parameter.name] is _OMITTED:
                values[parameter.name] = parameter.default
        bound = inspect.Signature(self._parameters).bind_partial()
        bound.arguments.update({name: v for name, v in values.items() if v is not _OMITTED})
        return Call(bound.args, bound.kwargs)


def type_of(fn: Callable[..., Any], parameter: Parameter) -> Type:
    source = inspect.unwrap(fn)
    if parameter.annotation is not Parameter.empty:
        annotation = argument_types.resolve(parameter.annotation, source.__module__)
    elif parameter.name == "self":
        path = source.__qualname__.split(".")[:-1]
        module: Any = sys.modules.get(source.__module__)
        annotation = reduce(lambda owner, name: getattr(owner, name, Model), path, module)
    else:
        is_plain = type(parameter.default) in (str, bool)
        annotation = type(parameter.default) if is_plain else Any
    if parameter.kind == Parameter.VAR_POSITIONAL:
        return Type(list[annotation])  # type: ignore[valid-type]
    if parameter.kind == Parameter.VAR_KEYWORD:
        return Type(dict[str, annotation])  # type: ignore[valid-type]
    found = argument_types.simplify(annotation)
    return Type(found.annotation, found.is_optional or parameter.default is None)


def _help(annotation: Any) -> str:
    if isinstance(annotation, type) and issubclass(annotation, Model) and annotation is not Model:
        return _("The primary key of the %(name)s") % {"name": annotation._meta.verbose_name}
    if annotation is timedelta:
        return _("Seconds, or a duration such as 2 03:00:00 for two days and three hours")
    return name_of(annotation)
