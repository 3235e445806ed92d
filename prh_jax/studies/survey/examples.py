"""Some samples with their nearest neighbours in two models, to show what the models share."""

import io
from collections.abc import Iterable

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from prh_jax import array_bytes
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Side
from prh_jax.io import media
from prh_jax.io.tables.sample_table import Samples
from prh_jax.metrics import neighbours
from prh_jax.metrics.mutual_knn import overlap
from prh_jax.settings.common import Config
from prh_jax.studies.model_features.inputs import Inputs
from prh_jax.workdir.tables import Tables

# The samples shown, as quantiles of their overlap. The best cases alone would flatter the models.
_QUANTILES = (1.0, 0.9, 0.5, 0.1)
_MOST_NEIGHBOURS = 10
_THUMBNAIL = (128, 128)


def side_by_side(a: Side, b: Side, inputs: Inputs, config: Config) -> Tables:
    """Rows of `neighbours.csv` for two sides of one layer each. Rank 0 is the sample itself."""
    samples = inputs.samples
    options = alignment.options("mutual_knn", config.analysis, inputs.null.exclude)
    find = neighbours.Search(seed=config.seed, **options).checked(len(samples)).find
    lists = [
        np.asarray(find(next(iter(side.layers.values())), place).indices)
        for place, side in enumerate((a, b))
    ]
    shares = np.asarray(overlap(*lists))
    order = np.argsort(shares, kind="stable")
    rows = []
    for quantile in _QUANTILES:
        query = order[round(quantile * (len(order) - 1))]
        keys = {"model_a": a.model, "model_b": b.model, "quantile": quantile}
        keys |= {"query": samples.ids[query], "overlap": shares[query]}
        for side, own, other in zip((a, b), lists, lists[::-1], strict=True):
            for rank, row in enumerate([query, *own[query, :_MOST_NEIGHBOURS]]):
                found = {"rank": rank, "id": samples.ids[row], "shared": row in other[query]}
                rows.append(keys | {"model": side.model, "point": next(iter(side.layers))} | found)
    return {"neighbours": pd.DataFrame(rows)}


def texts(ids: Iterable[str], samples: Samples, columns: Iterable[str | None]) -> list[str]:
    """Each sample's text: from its entry of `columns` if that holds texts, or else the first."""
    place = {name: row for row, name in enumerate(samples.ids)}
    known = [name for name, column in samples.columns.items() if column.modality == "text"]

    def text(sample: str, column: str | None) -> str:
        column = column if column in known else next(iter(known), None)
        return "" if column is None else "".join(samples.texts(column)[place[sample]][:1])

    return list(map(text, ids, columns))


def thumbnails(ids: set[str], samples: Samples) -> bytes | None:
    """A `.npz` in which `arr_i` holds a small JPEG of the sample `ids[i]`; None with no images."""
    visual = [
        x for kind in ("image", "video") for x in samples.columns.values() if x.modality == kind
    ]
    if not visual:
        return None
    column, pictures = visual[0], {}
    for name, path in zip(samples.ids, column.values, strict=True):
        if name in ids and path and not media.unreadable(path, column.modality):
            is_clip, picture = column.modality == "video", io.BytesIO()
            image = media.read_frames(path, 1)[0] if is_clip else media.read_image(path)
            ImageOps.contain(image, _THUMBNAIL, Image.Resampling.LANCZOS).save(picture, "JPEG")
            pictures[name] = np.frombuffer(picture.getvalue(), np.uint8)
    return array_bytes.to_npz(*pictures.values(), ids=np.array(list(pictures), str))
