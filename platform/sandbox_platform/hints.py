"""The names from `typing` that the modules on a run's path use.

Type checkers get the real ones. At run time these are stand-ins, since importing `typing`, and
compiling each field's annotation as its `NamedTuple` does, costs a tenth of the command's start-up.
"""

__all__ = ["TYPE_CHECKING", "Any", "Generic", "NamedTuple", "NoReturn", "Self", "TypeVar"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar
else:
    from collections import namedtuple
    from types import GenericAlias

    Any = NoReturn = Self = object

    def TypeVar(name):
        return object

    class Generic:
        __class_getitem__ = classmethod(GenericAlias)

    class _TupleMaker(type):
        """For modules with `from __future__ import annotations`."""

        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            defaults = [body.pop(field) for field in fields if field in body]
            made = namedtuple(name, fields, defaults=defaults, module=body["__module__"])
            for key, value in body.items():
                setattr(made, key, value)
            return made

    class NamedTuple(metaclass=_TupleMaker):
        pass
