"""The records of JSON Lines, of a JSON list, and of COCO's and Karpathy's files of captions."""

import collections
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from prh_jax.errors import UserError, require
from prh_jax.io.tables.records import Record


def _parse(text: str, where: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where} is not valid JSON at line {first_line + error.lineno - 1} ({error.msg}); "
            "mend it, or copy it again if it was cut short."
        ) from None


def of_lines(lines: list[str], where: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _parse(line.rstrip(), where, number)


def _coco(images: list[Any], annotations: list[Any], where: str) -> Iterator[Record]:
    require(
        any("caption" in each for each in annotations),
        f"{where} is a COCO file with no captions; give one such as captions_val2017.json.",
    )
    captions = collections.defaultdict(list)
    for each in annotations:
        captions[each["image_id"]].append(each["caption"])
    for each in images:
        yield {"image": each["file_name"], "caption": captions[each["id"]], "image_id": each["id"]}


def _karpathy(images: list[Any]) -> Iterator[Record]:
    for each in images:
        yield {
            "image": posixpath.join(each.get("filepath", ""), each["filename"]),
            "caption": [sentence["raw"] for sentence in each["sentences"]],
            "split": each.get("split"),
        }


def of_document(lines: list[str], where: str) -> Iterator[Record]:
    # Hugging Face's `to_json` writes JSON Lines, whatever the file is called.
    if sum(line.startswith("{") and line.rstrip().endswith("}") for line in lines[:2]) == 2:
        yield from of_lines(lines, where)
        return
    document = _parse("".join(lines), where)
    if isinstance(document, list):
        yield from document
        return
    require(
        isinstance(document, dict) and isinstance(document.get("images"), list),
        f"{where} is neither a list of records nor COCO's or Karpathy's captions; save a record "
        'for each sample, as to_json(orient="records") does in pandas.',
    )
    is_coco = "annotations" in document
    try:
        images = document["images"]
        yield from _coco(images, document["annotations"], where) if is_coco else _karpathy(images)
    except (KeyError, TypeError, AttributeError) as error:
        kind = "COCO's" if is_coco else "Karpathy's"
        cause = f"lacks {error}" if isinstance(error, KeyError) else "is not a record"
        raise UserError(f"{where} looks like {kind} captions, but an entry {cause}.") from None
