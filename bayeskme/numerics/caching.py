"""A cached property that is safe to read inside a caller's trace."""

from functools import cached_property
from typing import Any, TypeVar

from bayeskme.numerics.precision import is_traced

T = TypeVar("T")


class concrete_cache(cached_property[T]):
    """A `cached_property` that keeps only concrete values: a tracer would outlive its trace."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = super().__get__(instance, owner)
        if instance is not None and is_traced(instance, value):
            vars(instance).pop(str(self.attrname), None)
        return value
