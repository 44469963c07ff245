"""How settings are declared: the code reads them by section, and users give them by flat names."""

import functools
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from msgspec import Meta, Struct, structs

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Replicas = Annotated[int, Meta(ge=0, le=1024)]
Seconds = Annotated[float, Meta(ge=0, le=1e8)]
Timeout = Annotated[float, Meta(gt=0, le=1e6)]

Narrower = TypeVar("Narrower", bound="Settings")


def help_text(text: str, *short_flags: str) -> Meta:
    return Meta(description=text, extra={"short_flags": short_flags})


class Section(Struct, kw_only=True, frozen=True):
    """The settings of one owner. `field(name=...)` gives a flat name that differs from the attribute's."""


class Settings(Struct, kw_only=True, frozen=True):
    """Each field is a section, or a setting that needs none."""

    @classmethod
    def from_flat(cls, **values: Any) -> Self:
        """The values are trusted. Those of users go through `options.resolve`."""
        declared = declarations(cls)
        if unknown := values.keys() - declared.keys():
            raise TypeError(f"{cls.__name__} has no setting {min(unknown)!r}")
        grouped: dict[str | None, dict[str, Any]] = {}
        for name, value in values.items():
            section, field = declared[name]
            grouped.setdefault(section, {})[field.name] = value
        sections = {name: kind(**grouped.get(name, {})) for name, kind in _sections(cls).items()}
        return cls(**sections, **grouped.get(None, {}))

    def flat(self) -> dict[str, Any]:
        return {
            name: getattr(getattr(self, section) if section else self, field.name)
            for name, (section, field) in declarations(type(self)).items()
        }

    def replace(self, **overlay: Any) -> Self:
        return self.from_flat(**self.flat() | overlay)

    def narrow(self, kind: type[Narrower]) -> Narrower:
        """A copy with only the settings that `kind` declares."""
        values = self.flat()
        return kind.from_flat(**{name: values[name] for name in declarations(kind)})


class Declaration(NamedTuple):
    section: str | None
    field: structs.FieldInfo


@functools.cache
def declarations(kind: type[Settings]) -> dict[str, Declaration]:
    """By flat name."""
    found: dict[str, Declaration] = {}
    for outer in structs.fields(kind):
        section = _sections(kind).get(outer.name)
        for field in structs.fields(section) if section else [outer]:
            if field.encode_name in found:
                raise TypeError(f"{kind.__name__} declares {field.encode_name!r} twice")
            found[field.encode_name] = Declaration(outer.name if section else None, field)
    return found


@functools.cache
def _sections(kind: type[Settings]) -> dict[str, type[Section]]:
    fields = structs.fields(kind)
    return {each.name: each.type for each in fields if isinstance(each.type, type) and issubclass(each.type, Section)}
