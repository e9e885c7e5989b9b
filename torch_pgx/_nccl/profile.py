"""The file that `tune` writes and `Options.load` reads. docs/tuning.md describes it."""

import json
import os
from pathlib import Path
from typing import Any

from torch_pgx._nccl.config import Rule, keywords_of

FORMAT = "torch-pgx nccl profile"
VERSION = 1
_MOST_BYTES = 16 * 2**20


def write(path: Path, rules: dict[str, list[Rule]], **record: Any) -> None:
    """`record` is for people, and is not read back."""
    plain = {mode: [keywords_of(rule) for rule in found] for mode, found in rules.items()}
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    content = {"format": FORMAT, "version": VERSION, "rules": plain, **record}
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def read(path: str | os.PathLike[str], mode: str) -> list[Rule]:
    try:
        return _parse(path, mode)
    except (ValueError, TypeError, RecursionError) as error:
        cause = str(error).removeprefix("pgx_nccl: ")
        raise ValueError(f"pgx_nccl: cannot load the profile {os.fspath(path)}: {cause}") from None


def _parse(path: str | os.PathLike[str], mode: str) -> list[Rule]:
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB, so it is not a profile.")
    try:
        content = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON ({error}).") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("it was not written by `python -m torch_pgx tune`.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"it has version {content.get('version')!r}, and this torch-pgx reads version "
            f"{VERSION}. Upgrade torch-pgx, or tune again."
        )
    found = content.get("rules")
    entries = found.get(mode) if isinstance(found, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f'it has no list of rules under "rules", "{mode}".')
    return [Rule(**entry) for entry in entries]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f'"{key}" is given twice in one object.')
        content[key] = value
    return content
