"""Validated, immutable options, with errors in the words of the command line."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, get_type_hints

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from calib.base.errors import CalibError, suggest

ALL = -1


def _check_count(count: int) -> int:
    if count < 1 and count != ALL:
        raise ValueError("give a count of at least 1, or -1 for all")
    return count


def check_name(name: str) -> str:
    unsafe = any(character in "/\\" or character < " " for character in name)
    if unsafe or not 0 < len(name.encode()) <= 200 or name.startswith("."):
        raise ValueError("give a short file name, with no slash and no leading dot")
    return name


def _listed(value: object) -> object:
    return [value] if type(value) in (str, int, float) else value


ONE_IS_A_LIST = BeforeValidator(_listed)
"""Lets a key that takes a list be given one value without the brackets."""
Count = Annotated[int, AfterValidator(_check_count)]
Name = Annotated[str, AfterValidator(check_name)]


class Options(BaseModel):
    """Base of every group of settings. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )
    locations: ClassVar[frozenset[str]] = frozenset()
    """Keys that say where inputs lie. A set's identity uses the inputs' fingerprints instead."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], group: str = "") -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise CalibError(cls._explain(error, f"{group}." if group else "")) from None

    @classmethod
    def _explain(cls, error: ValidationError, prefix: str) -> str:
        # A union reports one failure per member, so they are gathered by key.
        reasons: dict[str, list[str]] = {}
        for problem in error.errors():
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
            if not problem["loc"]:  # A rule about several keys.
                whose = f" of {prefix[:-1]}" if prefix else ""
                reasons[f"The keys{whose} do not go together:"] = [reason]
                continue
            key, nested = str(problem["loc"][0]), cls.model_fields.get(str(problem["loc"][0]))
            known = list(cls.model_fields)
            if nested and isinstance(nested.default, Options):
                known = [f"{key}.{name}" for name in type(nested.default).model_fields]
                key = ".".join(map(str, problem["loc"][:2]))
            if problem["type"] == "extra_forbidden":
                hint = suggest(prefix + key, (prefix + name for name in known))
                reasons[f"Unknown key '{prefix}{key}'."] = [hint]
            elif problem["type"] == "missing":
                reasons[f"{prefix}{key} is required:"] = [f"add {prefix}{key}=VALUE."]
            else:
                subject = f"{prefix}{key}={problem['input']!r}"
                reasons.setdefault(f"{subject} is not valid:", []).append(reason)
        return "\n".join(f"{subject} {', or '.join(why)}" for subject, why in reasons.items())

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(self.locations))


class Plugin:
    """Something the registry builds. A subclass names its options by annotating `options`."""

    options: Options

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def options_class(cls) -> type[Options]:
        options: type[Options] = get_type_hints(cls)["options"]
        return options
