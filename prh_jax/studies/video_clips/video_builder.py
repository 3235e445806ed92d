"""Decodes videos, in parallel, into a TFDS data set of ArrayRecord files, and opens it."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
import tqdm
from etils import epath

from prh_jax import array_bytes
from prh_jax.studies.video_clips import storage, video_decoder
from prh_jax.studies.video_clips.clips import SIZE
from prh_jax.studies.video_clips.video_store import Entry, Paths, Store

# TFDS holds a whole shard in memory, and a record may not pass 2 GB.
_SOURCE_BYTES_PER_SHARD = 8 << 20
_FRAMES_PER_RECORD = 256

Decoded = tuple[Entry, video_decoder.Frames]


@dataclasses.dataclass
class VideosConfig(tfds.core.BuilderConfig):
    paths: Paths = dataclasses.field(default_factory=dict)
    # Videos that are already decoded, by name. They are copied in, and not decoded again.
    decoded: dict[str, Decoded] = dataclasses.field(default_factory=dict, repr=False)


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Keeps TFDS from asking Google Cloud Storage about a data set that is not there."""


class PrhVideos(tfds.core.dataset_builder.ShardBasedBuilder):
    """Each record is up to 256 consecutive frames of a video. `info.metadata` lists the videos."""

    VERSION = tfds.core.Version("1.0.0")
    # TFDS's own search for this file imports importlib_resources, which it does not install.
    code_path = epath.Path(__file__)

    def _create_builder_config(self, builder_config: VideosConfig, version: Any) -> VideosConfig:
        """Accepts any config. TFDS would warn on every run that the class does not list it."""
        return builder_config

    def _info(self) -> tfds.core.DatasetInfo:
        frames = tfds.features.Tensor(shape=(None, SIZE, SIZE, 3), dtype=np.uint8, encoding="bytes")
        video = tfds.features.Tensor(shape=(), dtype=np.int64)
        return _LocalInfo(
            builder=self,
            features=tfds.features.FeaturesDict({"video": video, "frames": frames}),
            metadata=tfds.core.MetadataDict(videos=[]),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        paths = self.builder_config.paths
        offsets = np.cumsum([storage.stamp(path)[0] for path in paths.values()])
        _, counts = np.unique(offsets // _SOURCE_BYTES_PER_SHARD, return_counts=True)
        # TFDS writes the shards in order, so each can take its videos from one shared iterator.
        stream = enumerate(_decode_ahead(self.builder_config))
        return {"train": [functools.partial(self._records, stream, count) for count in counts]}

    def _records(
        self, stream: Iterator[tuple[int, Decoded]], count: int
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for video, (entry, frames) in itertools.islice(stream, count):
            self.info.metadata["videos"].append(entry)
            for start in range(0, len(frames), _FRAMES_PER_RECORD):
                run = frames[start : start + _FRAMES_PER_RECORD]
                yield f"{video}/{start}", {"video": video, "frames": run}

    def prepare(self) -> None:
        local = tfds.download.DownloadConfig(try_download_gcs=False)
        with contextlib.redirect_stdout(io.StringIO()):  # TFDS announces a download.
            self.download_and_prepare(download_config=local)


def folder_for(data_dir: pathlib.Path, identity: object, *revision: int) -> pathlib.Path:
    """Where the files that `identity` describes are stored, by this revision of the decoder."""
    return data_dir / PrhVideos.name / array_bytes.digest(repr(identity), *revision)


def open_store(folder: pathlib.Path, paths: Paths, decoded: dict[str, Decoded]) -> Store:
    """The store in `folder`. If there is none yet, `paths` are first decoded into it."""
    with storage.locked(folder):
        for abandoned in folder.glob("incomplete.*"):
            shutil.rmtree(abandoned)
        config = VideosConfig(name=folder.name, paths=paths, decoded=decoded)
        builder = PrhVideos(data_dir=folder.parents[1], config=config, file_format="array_record")
        builder.prepare()
        entries = builder.info.metadata["videos"]
        shape = (sum(entry.get("length", 0) for entry in entries), SIZE, SIZE, 3)
        if not shape[0]:
            return Store(entries, np.empty(shape, np.uint8))  # An empty file cannot be mapped.
        # ArrayRecord is compressed, and too slow to serve single frames to a training step.
        flat = folder / str(builder.version) / "frames.uint8"
        if storage.stamp(epath.Path(flat))[0] != np.prod(shape):
            with storage.staged(flat) as partial, partial.open("wb") as file:
                # One shard at a time, because a data source keeps all its files open.
                for shard in np.flatnonzero(builder.info.splits["train"].shard_lengths):
                    records = builder.as_data_source(f"train[{shard}shard]")
                    file.writelines(record["frames"].tobytes() for record in records)
        return Store(entries, np.asarray(np.memmap(flat, np.uint8, "r", shape=shape)))


def _decode_ahead(config: VideosConfig) -> Iterator[Decoded]:
    """Decodes in order, a few videos ahead. `Executor.map` has no such limit, and fills memory."""
    workers = min(os.cpu_count() or 1, 16)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        pending: collections.deque[concurrent.futures.Future[Decoded]] = collections.deque()
        for name, path in tqdm.tqdm(config.paths.items(), "Decoding", unit="video", disable=None):
            pending.append(pool.submit(_decode, name, path, config.decoded))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode(name: str, path: epath.Path, decoded: dict[str, Decoded]) -> Decoded:
    if name in decoded:
        return decoded[name]
    try:
        frames, fps = video_decoder.decode(path)
        revised = {"revised": True} if video_decoder.is_revised(path) else {}
    except video_decoder.Unusable as reason:
        return {"name": name, "problem": str(reason)}, np.empty((0, SIZE, SIZE, 3), np.uint8)
    entry = {"name": name, "length": len(frames), "fps": fps, "sha256": storage.sha256(path)}
    return entry | revised, frames
