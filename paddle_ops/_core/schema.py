"""Turns an operator's named fields into its schema and the flat arguments of that, and back."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Annotated, Any, get_type_hints

from torch import Tensor

SymInt = Annotated[int, "SymInt"]  # A size that may be symbolic while a program is traced.

_TYPE_NAMES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    SymInt: "SymInt",
    SymInt | None: "SymInt?",
    int: "int",
    int | None: "int?",
    float: "float",
    bool: "bool",
    str: "str",
}


def _parts(name: str, annotation: Any) -> Iterator[tuple[str, str]]:
    if annotation in _TYPE_NAMES:
        yield name, _TYPE_NAMES[annotation]
    else:
        for part, kind in get_type_hints(annotation, include_extras=True).items():
            yield part, _TYPE_NAMES[kind]


def fields_getter(paths: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    """`attrgetter`, but it always gives a tuple."""
    if not paths:
        return lambda call: ()
    get = attrgetter(*paths)
    return get if len(paths) > 1 else lambda call: (get(call),)


class Schema:
    """The arguments of a dataclass. One field may be a NamedTuple, which stands for its fields."""

    def __init__(self, cls: Any) -> None:
        fields, hints = dataclasses.fields(cls), get_type_hints(cls, include_extras=True)
        self.cls, self.fields = cls, tuple(field.name for field in fields)
        self.group, self.group_type, self.group_end = len(fields), None, len(fields)
        for i, name in enumerate(self.fields):
            if hints[name] not in _TYPE_NAMES:
                self.group, self.group_type = i, hints[name]
                self.group_end = i + len(hints[name]._fields)
        self.arguments = [part for name in self.fields for part in _parts(name, hints[name])]
        prefixes = {name: "" if hints[name] in _TYPE_NAMES else f"{name}." for name in self.fields}
        self.tensor_paths = [
            prefixes[name] + part
            for name in self.fields
            for part, kind in _parts(name, hints[name])
            if "Tensor" in kind
        ]
        # A schema can give defaults only to its last arguments.
        self.defaults: list[Any] = []
        for field in reversed(fields):
            if field.default is dataclasses.MISSING:
                break
            self.defaults.insert(0, field.default)

    def text(self, name: str, results: int) -> str:
        arguments = [f"{kind} {argument}" for argument, kind in self.arguments]
        for i, default in enumerate(self.defaults, len(arguments) - len(self.defaults)):
            arguments[i] += f"={default!r}"
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        return f"{name}({', '.join(arguments)}) -> {returned}"

    def flatten(self, call: Any) -> list[Any]:
        values = [getattr(call, name) for name in self.fields]
        if self.group_type is not None:
            values[self.group : self.group + 1] = values[self.group]
        return values

    def complete(self, arguments: Sequence[Any]) -> list[Any]:
        """torch leaves out the last arguments where they have their defaults."""
        missing = len(self.arguments) - len(arguments)
        return [*arguments, *self.defaults[len(self.defaults) - missing :]]

    def unflatten(self, arguments: Sequence[Any]) -> Any:
        values = self.complete(arguments)
        if self.group_type is not None:
            span = slice(self.group, self.group_end)
            values[span] = (tuple.__new__(self.group_type, values[span]),)
        call = object.__new__(self.cls)
        call.__dict__ = dict(zip(self.fields, values))
        return call
