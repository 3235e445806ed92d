"""Everything that is known of what earlier releases stored in a workdir.

The code that opens a workdir calls these functions, so the rest of the package sees only today's
format. No stored file is changed. `--help` imports this module, so it loads neither pandas nor JAX.
"""

import base64
import dataclasses
import json
import math
import re
from typing import TYPE_CHECKING

from etils import epath

from prh_jax.settings.common import Config, walk
from prh_jax.workdir import bookkeeping, files, ownership
from prh_jax.workdir.files import Json

if TYPE_CHECKING:
    import pandas as pd

    from prh_jax.workdir.tables import Tables

# This empty file says that the ownership record is complete.
_HAS_RECORD = f"{ownership.RECORD}/version-1"
_PAGE_HEADINGS = (b"<h2>How this was run</h2>", b"<h2>Points</h2>")
# Release 0.1.0 had one world and one pair of video objectives, and did not store which.
_TIC_TAC_TOE = {
    "title": "Tic-Tac-Toe",
    "encodings": ["text", "image"],
    "board_shape": [3, 3],
    "num_games": 255_168,
}
_OBJECTIVES = {"reference": "autoencoder", "objective": "contrastive"}
_SHADES = {"b": 1.0, "n": 0.0, "g": 0.6}
_EARLIER_METHOD = (
    "These tables are from an earlier release, whose method differs from the one described below. "
    "It chose layers by their raw score, and took repeated rows for independent samples. {} "
    "Run the same command again for today's numbers."
)
_AND_ALSO = {
    "compare": "Its intervals do not allow for the choice of layers.",
    "survey": "Its p-values are not corrected for the number of pairs, its differences are between "
    "raw scores, and its gains are over one untrained pair.",
}


def _outputs(workdir: epath.Path) -> list[str]:
    """The report, tables and figures that a run or a sweep wrote, judged by their content."""
    names = []
    page = files.read(workdir / "report.html") or b""
    if page.startswith(bookkeeping.PAGE_OPENING) and any(x in page for x in _PAGE_HEADINGS):
        names.append("report.html")
        # The page lists the tables too, which serves if results.json is damaged.
        for listed in re.findall(rb"<p>Tables beside this page: (.*)\.</p>", page):
            names += listed.decode().split(", ")
        # It also embeds each of its figures, which tells those from the user's pictures.
        for name in files.matching(workdir, "figures/*.png"):
            picture = files.read(workdir / name)
            if picture and base64.b64encode(picture) in page:
                names.append(name)
    if results := bookkeeping.read(workdir, "results.json"):
        names += [f"{table}.csv" for table in results["tables"]]
    if (bookkeeping.read(workdir, "config.json") or {}).get("study") == "temporal":
        names.append("examples.npz")
    if sweep := bookkeeping.read(workdir, "sweep.json"):
        names += sweep["tables"]
        failures = files.matching(workdir, "failures/*.txt")
        names += [x for x in failures if (workdir / x).read_bytes().startswith(b"failed (")]
    return names


def add_ownership_record(workdir: epath.Path) -> None:
    """Builds `.written/` for a workdir of release 0.1.0, or one copied without its hidden files."""
    if (workdir / _HAS_RECORD).exists():
        return
    if any(bookkeeping.read(workdir, x) for x in ("config.json", "results.json", "sweep.json")):
        bookkeeping.reclaim(workdir, bookkeeping.names(workdir))
        for name in _outputs(workdir):
            if (content := files.read(workdir / name)) is not None:
                ownership.record(workdir, name, content)
    files.write(workdir / _HAS_RECORD, b"")


def upgrade_settings(stored: Json, config: Config) -> Json:
    """Adds, to stored settings by dotted name, the fields that `config` has gained since.

    A new field's default is always what the code did before it had that field.
    """
    fields = {name: field.default for name, field, _ in walk(config)}
    defaults = {name: x for name, x in fields.items() if x is not dataclasses.MISSING}
    return json.loads(json.dumps(defaults)) | stored


def upgrade_results(results: Json) -> Json:
    """The content of `results.json`, with the entries that earlier releases lacked."""
    added: Json = {"code": "", "data": "", "own_code": False}
    if results["study"] in ("tictactoe", "convergence", "encodings"):
        added["world"] = _TIC_TAC_TOE
    if results["study"] == "temporal" and "objective" not in results["config"]:
        results = results | {"config": results["config"] | _OBJECTIVES}
    return added | results


def upgrade_game_card(card: Json) -> Json:
    """A game model's `model.json`. Release 0.1.0 stored no world, encoding or digest of tokens."""
    names = {"world": "tictactoe", "encoding": card["keys"]["model"]}
    return names | {"training_digest": None, "example_games": []} | card


def _pictures(games: "pd.DataFrame") -> "pd.DataFrame":
    """Today's `pictures.csv`, from the 9 x 9 sheets that `games.csv` spells a letter to a pixel."""
    import numpy as np
    import pandas as pd

    sheets = np.reshape([[_SHADES[x] for x in sheet[1:]] for sheet in games["image"]], (-1, 9, 9))
    for axis in (1, 2):  # enlarges each pixel, and leaves a gap between the boards
        sheets = np.insert(sheets.repeat(3, axis), [9, 18], np.nan, axis)
    pixels = [("image", *place, shade) for place, shade in np.ndenumerate(sheets)]
    return pd.DataFrame(pixels, columns=["model", "game", "row", "column", "shade"])


def upgrade_tables(results: Json, tables: "Tables") -> tuple["Tables", list[str]]:
    """The tables with today's columns, and a note if an earlier method computed them."""
    study = results["study"]
    if study == "tictactoe" and "pictures" not in tables:
        return tables | {"pictures": _pictures(tables["games"])}, []
    # The setting `exclude` came with today's method, so its absence dates the tables.
    if study not in _AND_ALSO or "exclude" in results["config"]:
        return tables, []
    if study == "survey":
        rows = tables["calibration"]
        tables = tables | {
            "calibration": rows.assign(p_corrected=rows["p_value"], gain_p_corrected=math.nan),
            "models": tables["models"].assign(revision="", baseline=False),
        }
    return tables, [_EARLIER_METHOD.format(_AND_ALSO[study])]


# Checkpoints and trial steps from before the models were built of nested, stock Flax layers.

_PATH_IN_BLOCK = {
    "qkv": "attn/qkv",
    "attn": "attn/out",
    "mlp_fc": "mlp/fc",
    "mlp_proj": "mlp/proj",
}


def _nested_path(name: str, model_class: str) -> str:
    if model_class == "Autoencoder":
        return f"encoder/{name}" if name.startswith(("down", "latent")) else f"decoder/{name}"
    if name.startswith("layer"):
        block, _, layer = name.partition("_")
        return f"{block}/{_PATH_IN_BLOCK.get(layer, layer)}"
    return f"{name}/embedding" if name in ("tokens", "positions") else name


def upgrade_parameters(card: Json, params: dict) -> dict:
    """A model's parameters, or optimiser moments of the same structure, under today's names.

    Earlier releases kept all the layers of a transformer or an autoencoder in one flat dictionary.
    `card` is the model's `model.json`. A user's own module is left alone, whatever its names.
    """
    flat_name = {"Transformer": "layer0_qkv", "Autoencoder": "down0"}.get(card.get("class", ""))
    if "objective" in card or flat_name not in params:
        return params
    nested: dict = {}
    for name, value in params.items():
        *parents, leaf = _nested_path(name, card["class"]).split("/")
        branch = nested
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return nested


def upgrade_trial(record: Json, same_weights: bool) -> Json:
    """The part of a stored trial step of a user's objective that today's can be compared with.

    Earlier releases, whose records have no version, drew other initial weights for
    `video.Encoder`. Where the weights differ, so must the loss, the gradient and the state.
    """
    if "version" in record or same_weights:
        return record
    return record | {"signature": {part: record["signature"][part] for part in ("latent", "batch")}}
