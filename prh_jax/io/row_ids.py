"""Ids, which name the rows of features and labels, and when two spellings are the same id."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Mapping

import numpy as np

from prh_jax.errors import UserError, require
from prh_jax.io.tables.delimited import MARKERS

_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0+", re.ASCII)
_NAMES_IDS = re.compile(
    r".*[a-z]I[dD]s?|(?i:(.*[\W_]|sent|sentence|img|image|cap|caption|ann|coco|doc|token|word|user)ids?)"
)
_NAMES_ROWS = re.compile(
    r"(.*[\W_])?(index|indices|idx|stimul(us|i)|(file)?(path|name)s?|(file|key|trial|item)s?)", re.I
)
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d", re.ASCII)


def is_id_name(name: str) -> bool:
    return name.lower() in ("id", "ids")


def names_ids(name: str) -> bool:
    """Whether a name is like image_id, userId or sentids, and not like centroids."""
    return bool(_NAMES_IDS.fullmatch(name))


def may_name_rows(name: str) -> bool:
    """Whether a name is like image_id, file_name or trial, and not like rank or caption."""
    return names_ids(name) or bool(_NAMES_ROWS.fullmatch(name))


def is_unique(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values)


def counts_rows(values: list[str]) -> bool:
    """Whether values are row numbers: 0, 1, 2... as in pandas, or 1, 2, 3... as in R."""
    return any(values == [str(i + start) for i in range(len(values))] for start in (0, 1))


def as_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", errors="backslashreplace")
    if values.dtype.kind == "f":
        return np.array([np.format_float_positional(x, trim="-") for x in values], str)
    return np.asarray(values, str)


def normalise(text: str) -> str:
    """The one spelling of a value that saving may have respelled.

    macOS splits accents from their letters, pandas writes 7 as 7.0 once a column has had a gap, and
    NumPy and R write it as 7.0e+00.
    """
    text = unicodedata.normalize("NFC", text.strip().replace("\N{NO-BREAK SPACE}", " "))
    if _EXPONENT.fullmatch(text):
        return np.format_float_positional(float(text), trim="-")
    whole = _WHOLE_WITH_POINT.fullmatch(text)
    return whole[1] if whole else text


def as_ids(values: np.ndarray, where: str) -> np.ndarray:
    """Returns ids as text, so that 7, 7.0 and "7" name the same row."""
    require(values.ndim == 1, f"{where} has shape {list(values.shape)}; give one id a row.")
    ids = as_text(values)
    # Otherwise the rows that lack an id in two files would be paired with each other.
    missing = (
        np.isnan(values) if values.dtype.kind == "f" else np.isin(np.char.strip(ids), [*MARKERS])
    )
    for row in np.flatnonzero(missing)[:1]:
        raise UserError(f"{where} has no id in row {row}, counting from 0; give every row one.")
    for value, count in collections.Counter(ids.tolist()).most_common(1):
        require(count == 1, f"{where} has the id {value!r} {count} times; make the ids unique.")
    return ids


def find(wanted: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The position in `ids` of each of `wanted`, or -1.

    Both are normalised, unless that would merge two ids of one file, such as "a" and "a ".
    """
    exact = [wanted.tolist(), ids.tolist()]
    plain = [list(map(normalise, side)) for side in exact]
    merges = any(len(set(new)) < len(set(old)) for new, old in zip(plain, exact, strict=True))
    keys, known = exact if merges else plain
    position = {key: i for i, key in enumerate(known)}
    return np.array([position.get(key, -1) for key in keys], int)


def check_same_order(a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray]) -> None:
    """Refuses to pair rows by position if both sides name the same rows, in different orders.

    Each side gives its arrays in which no value repeats, by where they are.
    """
    if not (a and b):
        return
    plain_a, plain_b = (
        {where: list(map(normalise, as_text(x).tolist())) for where, x in side.items()}
        for side in (a, b)
    )
    pairs = list(itertools.product(plain_a.items(), plain_b.items()))
    # Row numbers agree whatever the order of the samples, so they prove nothing.
    if any(x == y and not counts_rows(x) for (_, x), (_, y) in pairs):
        return
    for (where_a, x), (where_b, y) in pairs:
        require(
            x == y or set(x) != set(y),
            f"{where_a} and {where_b} hold the same values in different orders; name both 'id' to "
            "pair the rows by them, or remove one to pair by position.",
        )
