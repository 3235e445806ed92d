"""Features that no network computed, to show how much alignment the inputs hold by themselves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from PIL import Image

from prh_jax.extraction.records import FRAMES
from prh_jax.io import media
from prh_jax.io.tables.sample_table import Samples
from prh_jax.studies.model_features.sources import FeatureFile, Layers, Reader, Source

_NAMES = {"text": "words", "image": "pixels", "audio": "spectrum", "video": "pixels"}
# The vocabulary's size is limited, and limited further where the counts would fill over 1 GiB.
_MOST_WORDS, _MOST_COUNTS = 4096, 2**28
# Chinese and Japanese put no spaces between words, so each character counts as one.
_WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+"
_THUMBNAIL, _COLOUR_LEVELS = 16, 4
_RATE, _WINDOW, _HOP, _BANDS, _SEGMENTS = 16_000, 400, 160, 40, 16


class Baseline(NamedTuple):
    name: str
    column: str
    modality: str
    layers: Layers

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(x.shape[1] for x in self.layers.values())


def _stacked(rows: Sequence[Layers]) -> Layers:
    """Stacks the samples' features and centres them, or the mean brightness would rule cosines."""
    layers = {name: np.array([row[name].ravel() for row in rows], np.float32) for name in rows[0]}
    return {name: x - x.mean(axis=0) for name, x in layers.items()}


def word_counts(samples: Samples, column: str) -> tuple[Any, list[str]]:
    """A sparse [samples, words] matrix of TF-IDF weights, and those words."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import

    most = min(_MOST_WORDS, _MOST_COUNTS // len(samples))
    counter = TfidfVectorizer(
        token_pattern=_WORD, stop_words="english", max_features=most, dtype=np.float32
    )
    try:
        weights = counter.fit_transform(map(" ".join, samples.texts(column)))
    except ValueError:
        raise media.Unreadable("holds no word but the commonest English ones") from None
    return weights, counter.get_feature_names_out().tolist()


def _of_image(image: Image.Image) -> Layers:
    small = np.asarray(image.resize((4 * _THUMBNAIL,) * 2, Image.Resampling.BOX), "f") / 256
    counts, _ = np.histogramdd(small.reshape(-1, 3), _COLOUR_LEVELS, [(0, 1)] * 3)
    thumbnail = small.reshape(_THUMBNAIL, 4, _THUMBNAIL, 4, 3).mean(axis=(1, 3))
    return {"thumbnail": thumbnail, "colours": np.sqrt(counts / counts.sum())}


def _of_photo(path: Any) -> Layers:
    return _of_image(media.read_image(path))


def _of_clip(path: Any) -> Layers:
    frames = list(map(_of_image, media.read_frames(path, FRAMES)))
    return {name: np.mean([frame[name] for frame in frames], axis=0) for name in frames[0]}


def _of_sound(path: Any) -> Layers:
    wave = media.read_sound(path, _RATE)
    hertz, _, power = scipy.signal.spectrogram(wave, _RATE, "hann", _WINDOW, _WINDOW - _HOP)
    mels = np.log1p(hertz / 700)
    centres, step = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    triangles = (1 - np.abs(mels - centres[1:-1, None]) / step).clip(0)
    levels = np.log(triangles @ power + 1e-12)
    # Resamples every sound's log-mel spectrogram to the same number of time steps.
    stretched = levels.repeat(_SEGMENTS, axis=1).reshape(_BANDS, _SEGMENTS, -1).mean(axis=2)
    average = np.concatenate([levels.mean(axis=1), levels.std(axis=1)])
    return {"average": average, "over_time": stretched - stretched.mean(axis=1, keepdims=True)}


def _layers(samples: Samples, column: str, modality: str) -> Layers:
    if modality == "text":
        return {"tfidf": word_counts(samples, column)[0].toarray()}
    of_file = {"image": _of_photo, "audio": _of_sound, "video": _of_clip}[modality]
    return _stacked([of_file(path or "") for path in samples.columns[column].values])


def compute(samples: Samples, models: Sequence[Source]) -> tuple[list[Baseline], list[str]]:
    """A baseline for each column that a model reads, and notes. A feature file counts for all."""
    columns = {x.column: x.modality for x in models if isinstance(x, Reader)}
    if any(isinstance(model, FeatureFile) for model in models):
        held = {name: column.modality for name, column in samples.columns.items()}
        columns = {name: kind for name, kind in held.items() if kind in _NAMES} | columns
    names = [*(_NAMES[kind] for kind in columns.values()), *(x.name for x in models)]
    baselines, notes = [], []
    for column, modality in columns.items():
        name = _NAMES[modality]
        if names.count(name) > 1:
            name = f"{name}@{column}"
        try:
            baselines.append(Baseline(name, column, modality, _layers(samples, column, modality)))
        except media.Unreadable as reason:
            notes.append(f"There is no baseline {name}: an entry of {column!r} {reason}.")
    return baselines, notes
