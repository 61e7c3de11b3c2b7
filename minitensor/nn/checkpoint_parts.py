"""Finds the files of a checkpoint in a folder or in an index, as Hugging Face writes them."""

from __future__ import annotations

import json
import re
from pathlib import Path, PurePosixPath

from minitensor.base.formats import Format, identify
from minitensor.nn.readers import File, checking_file

MOST_INDEX_BYTES = 1 << 26

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


def files_of(path: File) -> dict[File, list[str] | None]:
    """Each safetensors file, with the keys that it must give, or None for all that it has."""
    with checking_file(path, RecursionError, expected=[Format.FOLDER, Format.INDEX, Format.JSON]):
        if Path(path).is_dir():
            return _in_folder(Path(path))
        if identify(path) in (Format.INDEX, Format.JSON):
            return _in_index(Path(path))
    return {path: None}


def _in_folder(folder: Path) -> dict[File, list[str] | None]:
    def named(pattern: str) -> list[Path]:
        return sorted(x for x in folder.glob(pattern) if not x.name.startswith("."))

    for pattern in (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index.json",
    ):
        if len(found := named(pattern)) == 1:
            return files_of(found[0])
    names = [file.name for file in named("*.safetensors")]
    if (
        len(sets := {x and x.groups() for x in map(_PART.fullmatch, names)}) == 1
        and None not in sets
    ):
        ((stem, count),) = filter(None, sets)
        names = [f"{stem}-{n:05}-of-{count}.safetensors" for n in range(1, int(count) + 1)]
    elif len(names) > 1:
        raise ValueError(f"it is a folder with several checkpoints; give one of {names}")
    if not names:
        raise ValueError("it is a folder with no .safetensors file")
    return dict.fromkeys(folder / name for name in names)


def _in_index(index: Path) -> dict[File, list[str] | None]:
    if index.stat().st_size > MOST_INDEX_BYTES:
        raise ValueError(
            f"it is JSON, and longer than an index's limit of {MOST_INDEX_BYTES} bytes"
        )
    try:
        contents = json.loads(index.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"it is a JSON document that is cut off or damaged ({error})") from error
    places = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(places, dict):
        raise ValueError(f"it is {Format.JSON.value} with no weight_map")
    if not places:
        raise ValueError("it is an index whose weight_map is empty")
    keys: dict[File, list[str]] = {}
    for key, name in places.items():
        # The index may be a link into a cache. Its files are beside the link.
        if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"it puts {key!r:.80} in {name!r:.80}, which is outside its folder")
        keys.setdefault(index.parent / name, []).append(key)
    return {**keys}
