"""Settings: found by name, read from YAML, changed by `key=value`, and checked by type."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from r2d2.errors import UserError, suggestion
from r2d2.files import MIB, read_text

T = TypeVar("T")

MAX_DEPTH = 32
# What a value counts for at the least, in characters.
LEAST_SIZE = 10

TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Safe YAML with numbers as people write them: `2e-5` is one; `1:30` and dates are text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].removeprefix(TAG) in ("bool", "null", "merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                problem = f"{key.value!r} is also set on line {lines[key.value]}. Keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.add_implicit_resolver(
    f"{TAG}int", re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), list("-+0123456789")
)
_Loader.add_implicit_resolver(
    f"{TAG}float",
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d{1,2}|\.inf)$"),
    list("-+.0123456789"),
)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The settings in a YAML file."""
    text = read_text(path, max_bytes=MIB)
    # YAML takes it for a letter, and so reads another key or complains of the wrong line.
    if pasted := re.search(r"(?m)^ *(-|[\w.-]+:)?\xa0", text):
        line = text.count("\n", 0, pasted.end()) + 1
        raise UserError(f"{path}, line {line}: a no-break space. Type a plain space in its place.")
    settings = _parse(text, str(path))
    if settings is None:
        raise UserError(f"{path}: the file is empty. It should hold `key: value` settings.")
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected `key: value` settings, with a space after each colon.")
    return settings


def _parse(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except UserError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise UserError(f"{where}{line}: not valid YAML: {problem}.{hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets Python's own errors through for a value that contradicts its tag.
        raise UserError(f"{where}: not valid YAML: {error}") from error


def _check_size(text: str, where: str) -> None:
    """Counts characters as if aliases were written out, without writing them out."""
    total: float = 0
    sizes: dict[str | None, float] = {}
    unclosed: list[tuple[str | None, float]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = max(LEAST_SIZE, len(event.value))
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            sizes[event.anchor] = math.inf  # An alias inside its own anchor never ends.
            total += LEAST_SIZE
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        if total > MIB or len(unclosed) > MAX_DEPTH:
            raise UserError(
                f"{where}: more than 1 MiB of values (with aliases written out) or "
                f"{MAX_DEPTH} levels of nesting. Check that it is the right file."
            )


def merged(base: Any, changes: Any, *, by_name: bool = True) -> Any:
    """`changes` laid over `base`, section by section. Neither is modified.

    With `by_name`, text in `base` stands for `{name: text}`, as it does for a model or a judge.
    """
    if not isinstance(changes, Mapping):
        return changes
    if by_name and isinstance(base, str):
        base = {"name": base}
    kept = base if isinstance(base, Mapping) else {}
    return {**kept, **{k: merged(kept.get(k), v, by_name=by_name) for k, v in changes.items()}}


def nested(dotted: str, value: Any) -> dict[str, Any]:
    """`{"a": {"b": value}}` for `a.b`."""
    key, dot, rest = dotted.partition(".")
    return {key: nested(rest, value) if dot else value}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value that is no section, by its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def apply_overrides(mapping: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy of `mapping` with each `dotted.key=value` set, in order."""
    result = dict(mapping)
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")):
            raise UserError(f"{override!r}: write a setting as key=value, such as model.name=gpt2.")
        for name, value in flattened(result).items():
            if key.startswith(f"{name}.") and not isinstance(value, Mapping | str | None):
                raise UserError(f"{override!r}: {name} has no keys. Set it whole, as {name}=VALUE.")
        # Cleared first, since a typed mapping replaces the old one.
        for value in (None, _override_value(text, override)):
            result = merged(result, nested(key, value))
    return result


def _override_value(text: str, override: str) -> Any:
    """Lists, mappings, quoted text, numbers, booleans and null are YAML; the rest is as typed."""
    tag = _Loader("").resolve(yaml.ScalarNode, text, (True, False))
    if text.startswith(("[", "{", '"', "'")) or (text and tag != f"{TAG}str"):
        return _parse(text, repr(override))
    return text


def import_named(name: str, where: str, built_in: Mapping[str, str] = {}) -> Any:
    """What a setting names as `module:Class`, or by one of the classes in `built_in`'s modules."""
    module, _, attribute = (f"{built_in[name]}:{name}" if name in built_in else name).partition(":")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{where}: cannot import {name!r} ({error}). Write it as module:Class, and install "
            "the module or put its folder on PYTHONPATH."
        ) from error


def build(cls: type[T], mapping: Mapping[str, Any], where: str) -> T:
    """An instance of the dataclass `cls`. Errors name `where` and the dotted key.

    Text stands for `{name: text}` wherever a dataclass's first field is `name`. A section that is
    given in part keeps the rest of its field's default.
    """
    return convert(mapping, cls, where)


def convert(value: Any, hint: Any, where: str, key: str = "") -> Any:
    """`value` as the type `hint`, which may be or hold dataclasses."""
    from pydantic import ValidationError

    value = _expanded(value, hint, where, key, None)
    try:
        return _validator(hint)([value])[0]
    except ValidationError as error:
        # The deepest, since that is in the member of a union that the value was meant for.
        problems = sorted(error.errors(), key=lambda p: (p["type"] == "missing", -len(p["loc"])))
    first = problems[0]
    for part in first["loc"][1:]:
        with suppress(LookupError, TypeError):  # The name of a union's member is no key.
            value = None if part == first["loc"][-1] and first["type"] == "missing" else value[part]
            key += f"[{part}]" if isinstance(part, int) else f".{part}" if key else part
    if first["type"] == "missing":
        raise UserError(f"{where}: {key} is missing. Set it.")
    if first["type"] == "value_error":
        raise UserError(": ".join(filter(None, [where, key, str(first["ctx"]["error"])])))
    alike = [p for p in problems if p["loc"][:-1] == first["loc"][:-1] and p["input"] is value]
    wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in alike or [first])
    expected = " or ".join(text.partition(", unable")[0] for text in wanted)
    if isinstance(value, bool):
        expected += " (to mean the word yes, no, on or off, put it in quotes)"
    raise UserError(f"{where}: {key} is {_shown(value)}, but should be {expected}.")


@cache
def _validator(hint: Any) -> Callable[[list[Any]], tuple[Any]]:
    from pydantic import ConfigDict, TypeAdapter

    rules = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    # A dataclass takes these rules only from a type around it.
    return TypeAdapter(tuple[hint], config=rules).validate_python


def _expanded(value: Any, hint: Any, where: str, key: str, default: Any) -> Any:
    """Writes out the shorthands of `build`, and refuses what pydantic would take wrongly."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if value is None and NoneType in options:
        return None
    if cls := next(filter(dataclasses.is_dataclass, options), None):
        return _expanded_section(value, cls, where, key, default)
    origin, inner = get_origin(options[0]), get_args(options[0])
    # Null turns off a list, a mapping, an entry of one, or a key that is off by default.
    if value is None and (origin in (list, tuple, dict) or default in (0, "")):
        return origin() if origin in (list, tuple, dict) else default
    if (
        origin is dict
        and isinstance(value, Mapping)
        and not {Any, NoneType} & {inner[1], *get_args(inner[1])}
    ):
        value = {name: item for name, item in value.items() if item is not None}
    if origin in (list, tuple) and isinstance(value, str | int | float):
        value = [value]
    if _holds_dataclass(hint) and origin in (list, tuple):
        items = enumerate(value if isinstance(value, list | tuple) else [value])
        return [_expanded(v, inner[0], where, f"{key}[{i}]", None) for i, v in items]
    if _holds_dataclass(hint) and isinstance(value, Mapping):
        return {k: _expanded(v, inner[1], where, f"{key}.{k}", None) for k, v in value.items()}
    # pydantic would take true for 1, "nan" for a number, and 1.10 for the text "1.1".
    is_nan = float in options and str(value).lower().lstrip("+-") == "nan"
    if is_nan or (isinstance(value, bool) and bool not in options and {int, float} & {*options}):
        raise UserError(f"{where}: {key} is {_shown(value)}, but should be a number.")
    if isinstance(value, float) and str in options and float not in options:
        raise UserError(f"{where}: {key} is {value}, but should be text (put it in quotes).")
    return value


def _holds_dataclass(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint) or any(map(_holds_dataclass, get_args(hint)))


def _expanded_section(value: Any, cls: Any, where: str, key: str, default: Any) -> Any:
    if isinstance(value, cls):
        return value
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    place, prefix = (f"{where}: {key}", f"{key}.") if key else (where, "")
    if isinstance(value, str) and list(fields)[:1] == ["name"]:
        value = {"name": value}
    if value is None:
        value = {}
    if not isinstance(value, Mapping):
        raise UserError(f"{place} is {_shown(value)}, but should have keys: {', '.join(fields)}.")

    # Another model or judge shares nothing with the one that it replaces.
    replaced = getattr(default, "name", None)
    is_same = isinstance(default, cls) and value.get("name", replaced) == replaced
    hints, settings = get_type_hints(cls), {k: getattr(default, k) for k in fields if is_same}
    for name, item in value.items():
        if name not in fields:
            raise UserError(
                f"{where}: unknown key '{prefix}{name}'. {suggestion(str(name), fields)}"
            )
        kept = settings.get(name, _default(fields[name]))
        settings[name] = _expanded(item, hints[name], where, prefix + name, kept)
    return settings


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _shown(value: Any) -> str:
    return "empty" if value is None else f"{value!r:.80}"


PresetKind = Literal["recipes", "attacks", "eval"]


def bundled(kind: PresetKind) -> dict[str, Path]:
    """The presets of one kind: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    root = package / "_presets" if (package / "_presets").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / kind).glob("*.yaml"))}


def find_preset(kind: PresetKind, name: str | Path) -> Path:
    """The file at `name` if there is one, else the bundled preset so named, in any letter case."""
    path = Path(name)
    if path.is_file():
        return path
    presets = bundled(kind)
    wanted = path.name.removesuffix(".yaml")
    if path.parent in (Path(), Path(kind)):
        for stem, preset in presets.items():
            if stem.lower() == wanted.lower():
                return preset
    raise UserError(
        f"{name}: no such file, and no such preset in {kind}/. {suggestion(wanted, presets)}"
    )
