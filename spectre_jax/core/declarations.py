"""A dataclass of options declares each field with `option`, and calls `validate`.

That one declaration gives the Python argument, its check, and the flag with its help.
"""

import dataclasses
import functools
import numbers
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

import pydantic

from spectre_jax.core.errors import (
    InputError,
    describe_bounds,
)


@dataclasses.dataclass(frozen=True)
class Option:
    """What is declared about a field, beside its name, type and default."""

    help: str
    metavar: str | None = None
    group: str | None = None  # its heading in --help; without one, the option has no flag
    aliases: tuple[str, ...] = ()
    flag: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # further arguments of argparse's `add_argument`
    choices: tuple[str, ...] = ()
    ge: float | None = None
    le: float | None = None
    parse: Callable[[str, Any], Any] | None = None  # replaces the type's check: from name and value to what is stored
    secret: bool = False  # left out of reprs, reports and /server_info
    inherited: bool = False  # A drafter process takes its target's value.
    model_default: bool = False  # A model's generation_config.json may set it.
    implies_sampling: bool = False  # Its flag turns `spectre generate` from greedy decoding to sampling.


def option(default: Any, help: str, metavar: str | None = None, **declared: Any) -> Any:
    """Returns a dataclass field that carries an `Option`. A callable `default` makes a fresh value each time."""
    declaration = Option(help, metavar, **declared)
    settings = {"default_factory" if callable(default) else "default": default}
    return dataclasses.field(**settings, repr=not declaration.secret, metadata={"option": declaration})


def declarations(options: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(options)}


def public_fields(options: Any) -> dict[str, Any]:
    """Returns every field that is no secret, by name."""
    return {name: getattr(options, name) for name, declared in declarations(options).items() if not declared.secret}


def value_type(field: dataclasses.Field[Any]) -> Any:
    """Returns the type of a field's values: `int` for `int | None`."""
    return get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type


def validate(options: Any) -> None:
    """Checks each field of a frozen dataclass by its declaration, and stores the value in its plain form."""
    for name, default, parse in _parsers(options.__class__):
        value = getattr(options, name)
        # Each request passes here, so defaults are not checked.
        if value is not default and (parsed := parse(name, value)) is not value:
            object.__setattr__(options, name, parsed)


@functools.cache
def _parsers(options: Any) -> list[tuple[str, Any, Callable[[str, Any], Any]]]:
    fields = dataclasses.fields(options)
    return [(field.name, field.default, field.metadata["option"].parse or _type_parser(field)) for field in fields]


def _type_parser(field: dataclasses.Field[Any]) -> Callable[[str, Any], Any]:
    declared: Option = field.metadata["option"]
    kind: Any = Literal[declared.choices] if declared.choices else value_type(field)
    if kind in (int, float):
        kind = Annotated[kind, pydantic.Field(ge=declared.ge, le=declared.le), pydantic.BeforeValidator(_plain_number)]
    validator = pydantic.TypeAdapter(kind | None if types.NoneType in get_args(field.type) else kind).validator

    def parse(name: str, value: object) -> Any:
        try:
            return validator.validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            raise InputError(f"{name} {_complaint(error.errors()[0], declared, value)}") from None

    return parse


def _plain_number(value: object) -> object:
    """Lets NumPy's numbers pass strict checks, and keeps out a Decimal or a tensor, which merely converts to float."""
    if isinstance(value, (int, float)):
        return value
    return int(value) if isinstance(value, numbers.Integral) else value if isinstance(value, numbers.Real) else None


def _complaint(error: Mapping[str, Any], declared: Option, value: object) -> str:
    """Puts one of pydantic's errors in the words of the other checks."""
    if declared.choices:
        return f"must be one of {', '.join(declared.choices)}, not {value!r}"
    match error["type"]:
        case "greater_than_equal" | "less_than_equal":
            return f"must be {describe_bounds(declared.ge, declared.le)}, not {value}"
        case "string_type":
            return f"must be a string, not {type(value).__name__}"
        case kind:
            expected = {"int_type": "an integer", "float_type": "a number", "bool_type": "true or false"}.get(kind)
            return f"must be {expected}, not {value!r}" if expected else f"is not valid: {error['msg']}"
