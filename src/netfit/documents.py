"""Reading the JSON files that netfit saves, checked against the schemas that it ships."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from netfit.errors import FileError
from netfit.text import read_text

_TYPES = {"integer": "a whole number", "string": "text", "boolean": "true or false", "array": "a list"}
_TYPES |= {"number": "a number", "object": "an object"}


def read_document(path: Path, kind: str, command: str) -> dict[str, Any]:
    """The file as schemas/`kind`.json describes it, with whole numbers as ints. `command` is what writes one."""
    import jsonschema

    def refusal(problem: str, line: int | None = None) -> FileError:
        return FileError(path, f"is not a {kind}: {problem}; give a file as `{command}` wrote it", line)

    try:
        document: dict[str, Any] = json.loads(read_text(path).text, parse_float=_number, parse_constant=str)
    except json.JSONDecodeError as error:
        raise refusal(f"it is not JSON ({error.msg})", error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise refusal("it is nested too deeply or has a huge number") from error
    schema = json.loads((Path(__file__).parent / "schemas" / f"{kind}.json").read_bytes())
    version, latest = document.get("schema") if isinstance(document, dict) else None, schema["properties"]["schema"]
    if isinstance(version, int) and version > latest["const"]:
        raise FileError(path, f"has schema {version}, and this netfit reads up to {latest['const']}; upgrade netfit")
    if first := next(jsonschema.Draft202012Validator(schema).iter_errors(document), None):
        raise refusal(_problem(jsonschema.exceptions.best_match([first])))
    return document


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _problem(error: Any) -> str:
    """Where a document breaks its schema, and what belongs there. jsonschema's own message quotes the whole value."""
    place, rule = error.json_path.removeprefix("$").lstrip(".")[:80], error.schema
    if error.validator == "required":
        return f"{place}.{next(key for key in rule['required'] if key not in error.instance)} is missing".lstrip(".")
    wanted = _TYPES.get(str(rule.get("type")), "of another type")
    if error.validator in ("enum", "const"):
        wanted = f"one of {', '.join(map(str, rule.get('enum') or [rule['const']]))}"
    elif error.validator[:3] in ("min", "max"):
        wanted = f"{wanted} of at {'least' if error.validator[:3] == 'min' else 'most'} {error.validator_value:,}"
    return f"{place or 'it'} must be {wanted}"
