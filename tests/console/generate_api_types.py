"""Writes build/console-api.d.ts, the types that `tsc` checks the console's scripts against.

They are derived from the handlers' fields and return annotations, and from the protos.
"""

import json
from pathlib import Path
from typing import get_type_hints

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from msgspec import inspect

from plateful.console.handlers import HANDLERS

OUTPUT_PATH = Path(__file__).resolve().parents[2] / "build/console-api.d.ts"
# Protobuf's JSON mapping writes 64-bit integers as strings.
STRING_FIELD_TYPES = {
    FieldDescriptor.CPPTYPE_STRING,
    FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT64,
}
SCALAR_TYPE_NAMES = {
    inspect.StrType: "string",
    inspect.BytesType: "string",
    inspect.DateTimeType: "string",
    inspect.IntType: "number",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.NoneType: "null",
}
declarations = {}


def declare_interface(name, generate_members):
    """Declare `name` with the (name, is_optional, type) that `generate_members` yields, once."""
    if name not in declarations:
        declarations[name] = ""  # A message may refer to itself.
        declarations[name] = "".join(
            f"    {member}{'?' if is_optional else ''}: {type_name};\n"
            for member, is_optional, type_name in generate_members()
        )
    return name


def declare_message(descriptor):
    """Declare a protobuf message in its JSON form, and return the name of its type."""
    if descriptor.full_name == "google.protobuf.Timestamp":
        return "string"
    return declare_interface(
        descriptor.full_name.removeprefix("plateful.v1.").replace(".", "_"),
        lambda: ((f.name, f.has_presence, format_field_type(f)) for f in descriptor.fields),
    )


def format_field_type(field):
    """Return the TypeScript type of a protobuf field."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return f"Record<string, {format_field_type(field.message_type.fields_by_name['value'])}>"
    if field.message_type:
        name = declare_message(field.message_type)
    elif field.enum_type:
        name = " | ".join(json.dumps(value.name) for value in field.enum_type.values)
    elif field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        name = "boolean"
    else:
        name = "string" if field.cpp_type in STRING_FIELD_TYPES else "number"
    return f"Array<{name}>" if field.is_repeated else name


def format_type(info):
    """Return the TypeScript type of a msgspec type."""
    match info:
        case inspect.Metadata(type=inner_type):
            return format_type(inner_type)
        case inspect.StructType(cls=cls, fields=fields) | inspect.DataclassType(cls, fields):
            name = f"{cls.__name__}Body" if cls in HANDLERS.values() else cls.__name__
            return declare_interface(
                name, lambda: ((f.name, not f.required, format_type(f.type)) for f in fields)
            )
        case inspect.CustomType(cls=cls) if issubclass(cls, Message):
            return declare_message(cls.DESCRIPTOR)
        case inspect.CollectionType(item_type=item_type):
            return f"Array<{format_type(item_type)}>"
        case inspect.TupleType(item_types=item_types):
            return f"[{', '.join(map(format_type, item_types))}]"
        case inspect.DictType(value_type=value_type):
            return f"Record<string, {format_type(value_type)}>"
        case inspect.UnionType(types=types):
            return " | ".join(map(format_type, types))
        case inspect.LiteralType(values=values):
            return " | ".join(map(json.dumps, values))
    return SCALAR_TYPE_NAMES[type(info)]


def format_response_type(annotation):
    """Return the TypeScript type of what a handler with this return annotation sends."""
    if annotation is bytes:
        return "Blob"
    # msgspec rejects a union of protobuf messages, which it would be unable to decode.
    if isinstance(annotation, type(int | str)):
        return " | ".join(map(format_response_type, annotation.__args__))
    return format_type(inspect.type_info(annotation))


def generate_routes():
    """Yield the members of the interface `Routes`."""
    yield "NormalizeImage", False, "{ request: Blob; response: Blob }"
    for name, handler_type in HANDLERS.items():
        request = format_type(inspect.type_info(handler_type))
        response = format_response_type(get_type_hints(handler_type.call_daemon)["return"])
        yield name, False, f"{{ request: {request}; response: {response} }}"


if __name__ == "__main__":
    declare_interface("Routes", generate_routes)
    body = "".join(f"  interface {name} {{\n{text}  }}\n" for name, text in declarations.items())
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    OUTPUT_PATH.write_text(f"declare namespace Api {{\n{body}}}\n")
