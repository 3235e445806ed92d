"""Which arrays of a feature file or folder are its layers and its ids, from the headers alone."""

import collections
import contextlib
import dataclasses
import re

import numpy as np
from etils import epath

from prh_jax.errors import UserError, require
from prh_jax.io.arrays.formats import FORMATS, format_of, open_arrays
from prh_jax.io.arrays.stored_arrays import Arrays, Key, StoredArray, holds_ids, key_name, last_name
from prh_jax.io.features import batch_files, wide_tables
from prh_jax.io.row_ids import as_ids, is_id_name, is_unique, may_name_rows, names_ids
from prh_jax.io.tables.delimited import is_unnamed

# Unbiased CKA divides by n - 3.
MIN_ROWS = 4

_NOT_FEATURES = re.compile(
    r"labels?[-_\d]*|targets|((attention|padding|pixel|special_tokens)_)?masks?|offset_mapping|"
    r"b?box(es)?|index|indices|timestamps?",
    re.I,
)
# A wider array of such a name may well be a layer.
_LABEL_IF_ONE_WIDE = re.compile(r"y|target|class(es)?|groups?|blocks?|exclude", re.I)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The layers of a file or folder, checked but not yet loaded, and the ids of their rows.

    `advice` says how to join the arrays if they look like batches, and is otherwise empty. `keys`
    has the ids, or else any other arrays that could name the rows, by where they are.
    """

    path: str
    arrays: dict[str, StoredArray]
    ids: np.ndarray | None
    notes: tuple[str, ...]
    advice: str
    keys: dict[str, np.ndarray]

    @property
    def first(self) -> StoredArray:
        return next(iter(self.arrays.values()))

    @property
    def num_rows(self) -> int:
        return self.first.shape[0]


def is_layer(key: Key, array: StoredArray) -> bool:
    """Whether an array is features, and not the ids, labels or masks saved beside them."""
    name = last_name(key)
    is_named_otherwise = is_id_name(name) or names_ids(name) or _NOT_FEATURES.fullmatch(name)
    is_one_label = array.shape[1:] == (1,) and _LABEL_IF_ONE_WIDE.fullmatch(name)
    return len(array.shape) > 1 and not (is_named_otherwise or is_one_label or array.is_metadata)


def open_features(file: epath.Path, stack: contextlib.ExitStack) -> Arrays:
    """A file's arrays, rearranged if need be so that each layer is one array."""
    arrays = open_arrays(file, stack)
    if format_of(file).is_table and not any(is_layer(*each) for each in arrays.items()):
        return wide_tables.gather(arrays, str(file))
    return format_of(file).as_features(arrays, file)


def _find_files(root: epath.Path) -> tuple[list[epath.Path], list[str]]:
    """The files to read, and a note that names any feature files that were passed over."""
    require(root.exists(), f"{root} does not exist; check the path.")
    found = [f for f in root.iterdir() if not f.name.startswith(".")] if root.is_dir() else [root]
    found = sorted(file for file in found if file.suffix.lower() in FORMATS)
    require(found, f"{root} is no feature file or folder of them; use {', '.join(FORMATS)}.")
    rank = min(format_of(file).rank for file in found)
    read = [file for file in found if format_of(file).rank == rank]
    # A text table beside other features is most likely their labels, and needs no note.
    passed = [file for file in found if rank < format_of(file).rank]
    text = FORMATS[".csv"].rank
    unread = [file.name for file in passed if format_of(file).rank < text or is_id_name(file.stem)]
    note = f"Read only the {read[0].suffix} files of {root}, and not {', '.join(unread[:3])}."
    return read, [note] if unread else []


def _open_all(root: epath.Path, found: list[epath.Path], stack: contextlib.ExitStack) -> Arrays:
    """The arrays of all the files. In a folder, each key starts with the name of its file."""
    in_folder = root.is_dir()
    arrays: Arrays = {}
    for file in found:
        for key, array in open_features(file, stack).items():
            key = (file.stem, *key) if in_folder else key
            require(
                key not in arrays, f"{root} has two layers named {key_name(key)!r}; rename one."
            )
            arrays[key] = array
    return arrays


def _as_layer(array: StoredArray, alone: bool) -> StoredArray:
    """Checks a layer's shape, and drops the axes of length 1 that pooling leaves: [n, C, 1, 1].

    An array may be [rows, layers, width] only if it is `alone` in its file.
    """
    described = f"{array.where} has shape {list(array.shape)}"
    require(0 not in array.shape, f"{described}, which is empty; save it again.")
    rows, *rest = array.shape
    if not (alone and len(rest) == 2 and rest[1] > 1):
        rest = [length for length in rest if length > 1] or [1]
    # Otherwise a third axis holds tokens or patches, which must not be read as layers.
    require(
        len(rest) == 1 or (alone and len(array.shape) == 3),
        f"{described}, but a layer is [rows, width]; pool or flatten its other axes.",
    )
    require(
        len(rest) == 1 or rows >= rest[0],
        f"{described}, read as [rows, layers, width], so more layers than rows; swap the first "
        "two axes, or save one array a layer.",
    )
    require(rows >= MIN_ROWS, f"{described}: too few rows; give at least {MIN_ROWS}.")
    return dataclasses.replace(array, shape=(rows, *rest))


def check_same_rows(a: StoredArray, b: StoredArray, remedy: str) -> None:
    if a.shape[0] == b.shape[0]:
        return
    for one, other in ((a, b), (b, a)):
        if one.shape[1] == other.shape[0] and one.shape[1] != other.shape[1]:
            remedy = f"transpose {one.where} whose shape is {list(one.shape)}"
    raise UserError(f"{a.where} has {a.shape[0]} rows but {b.where} has {b.shape[0]}; {remedy}.")


def _name_layers(layers: Arrays, root: epath.Path, by_file: bool) -> dict[str, StoredArray]:
    """The checked layers by name, in natural order. `by_file` if keys start with a file's name."""
    in_file = collections.Counter(key[:by_file] for key in layers)
    named = {}
    for key, array in layers.items():
        layer = _as_layer(array, alone=in_file[key[:by_file]] == 1)
        name = key_name(key) or (root.stem if len(layer.shape) == 2 else "")
        require(name not in named, f"{root} has two layers named {name!r}; rename one.")
        named[name] = layer
    ordered = {name: named[name] for name in sorted(named, key=batch_files.natural)}
    first = next(iter(ordered.values()))
    for layer in ordered.values():
        check_same_rows(first, layer, "give every layer one row for each sample")
    return ordered


def _read_ids(stored: list[StoredArray], num_rows: int) -> np.ndarray | None:
    ids = [as_ids(each.load(), each.where) for each in stored]
    for each, values in zip(stored, ids, strict=True):
        require(
            len(values) == num_rows,
            f"{each.where} has {len(values)} ids for {num_rows} rows; give one a row.",
        )
        require(
            np.array_equal(values, ids[0]),
            f"{each.where} differs from {stored[0].where} so the layers are not paired; "
            "save every file's rows in one order.",
        )
    return ids[0] if ids else None


def _keys(arrays: Arrays, num_rows: int) -> dict[str, np.ndarray]:
    """The arrays that could name the rows: an index or the like, in which no value repeats."""
    found = {}
    for key, array in arrays.items():
        name = last_name(key)
        is_index = array.is_metadata or is_unnamed(name)
        if array.shape != (num_rows,) or not (is_index or may_name_rows(name)):
            continue
        # One that cannot be read, such as pickled text, is not needed either.
        with contextlib.suppress(UserError):
            if (values := array.load()).dtype.kind in "iufSU" and is_unique(values):
                found[array.where] = values
    return found


def _check_unmasked(others: Arrays, layers: Arrays) -> None:
    """Refuses a masked array that was saved as `data` and `mask`, since no format holds one."""
    shapes = {layer.shape for layer in layers.values()}
    for key, array in others.items():
        if last_name(key) == "mask" and array.shape in shapes and key not in layers:
            mask = array.load()
            require(
                mask.all() or not mask.any(),
                f"{array.where} marks some features as missing; drop those rows, or fill them in "
                "and leave the mask out.",
            )


def _skipped_note(root: epath.Path, skipped: list[Key], has_ids: bool) -> str:
    names = [repr("/".join(map(str, key))) for key in skipped]
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    pairing = "" if has_ids else " Rows pair by position, since no array is named 'ids'."
    return f"Left out of {root}, as not features: {listed}.{pairing}"


def open_contents(
    path: epath.PathLike, stack: contextlib.ExitStack, batches: bool, option: str
) -> Contents:
    """Reads and checks the headers and the ids, and no features.

    Args:
      batches: whether the files, list entries or arrays are batches of rows, and not layers.
      option: how the caller's user would set `batches`, for the advice to do so.
    """
    root = epath.Path(path)
    found, notes = _find_files(root)
    arrays, in_folder = _open_all(root, found, stack), root.is_dir()
    ids = {key: array for key, array in arrays.items() if holds_ids(key, array)}
    others = {key: array for key, array in arrays.items() if key not in ids}
    layers = {key: array for key, array in others.items() if is_layer(key, array)}
    # A name such as "targets" marks labels only beside other arrays.
    layers = layers or {key: array for key, array in others.items() if len(array.shape) > 1}
    require(others, f"{root} holds no layers; save one [rows, width] array for each.")
    if not layers:
        first = next(iter(others.values()))
        first.load()  # If it holds pickled objects, this raises the more useful message.
        raise UserError(
            f"{first.where} has shape {list(first.shape)}, but a layer is [rows, width]; stack or "
            "reshape it."
        )
    _check_unmasked(others, layers)
    skipped = [key for key in others if key not in layers]
    notes += [_skipped_note(root, skipped, bool(ids))] if skipped else []

    advice = ""
    if batches:
        num_arrays = len(layers)
        layers = batch_files.join(layers, in_folder, str(root))
        ids = batch_files.join(ids, in_folder, f"{root}, array 'ids',")
        notes.append(f"Joined {num_arrays // len(layers)} batches of {root}.")
    elif batch_files.look_like_batches(layers, in_folder):
        advice = (
            f"The {len(layers)} arrays of {root} were read as layers; if they are batches of "
            f"rows, pass {option}."
        )
    try:
        named = _name_layers(layers, root, by_file=in_folder and not batches)
        num_rows = next(iter(named.values())).shape[0]
        row_ids = _read_ids(list(ids.values()), num_rows)
    except UserError as error:
        raise UserError(f"{error} {advice}".strip()) from None
    notes += [advice] if advice else []
    if row_ids is None:
        keys = _keys({key: others[key] for key in skipped}, num_rows)
    else:
        keys = {f"{root}, in its ids,": row_ids}
    return Contents(str(root), named, row_ids, tuple(notes), advice, keys)
