"""From a PyTorch model and its inputs to features: load, batch, run and pool."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image

from prh_jax.backend import torch_device
from prh_jax.errors import UserError, require
from prh_jax.extraction import dry_run, gathering, media_batches, readers, text_batches, towers
from prh_jax.extraction import inputs as kinds
from prh_jax.extraction.records import Batch, Extracted, Options
from prh_jax.extraction.untrained import twin
from prh_jax.io import media

# A model is copied to one more accelerator for every so many batches.
_BATCHES_A_COPY = 4


class _Model(NamedTuple):
    """A model that is ready to run: `module` is its tower, and `prefix` that tower's path in it.

    `modality` is that of the tower, which with `by_frame` reads the frames of clips. It and
    `processor` are None for a module that is given tensors. Only transformers' and timm's own code
    is copied to other accelerators: any other may keep state, or assume the current device.
    """

    name: str
    module: Any
    modality: str | None = None
    processor: Any = None
    prefix: str = ""
    by_frame: bool = False
    may_copy: bool = False


def _tower_modality(
    inputs: Any, readable: Sequence[str], options: Options, name: str
) -> tuple[str, bool]:
    """The `modality` and `by_frame` of a `_Model` for these inputs."""
    given = kinds.modality(inputs, readable, options.modality, name)
    modality = kinds.tower_for(given, readable)
    return modality, modality != given


def _by_name(name: str, inputs: Any, options: Options) -> _Model:
    """Loads a model from the Hub or a folder. Cheap checks come before the weights' download."""
    from prh_jax.extraction import hub

    require(options.transform is None, f"{name} has its own processor; leave out the transform.")
    with hub.quietly():
        whole = hub.skeleton(name, options.trust_remote_code)
        modality, by_frame = _tower_modality(inputs, hub.modalities(whole, name), options, name)
        tower = towers.tower(whole, modality)
        prefix = towers.path_to(tower, whole)
        if modality != "text":
            media_batches.check_files(inputs)
        processor = hub.processor(name, tower, modality, options.trust_remote_code)
        if modality == "image":
            # A processor that tiles its photos is refused here, before any weights are fetched.
            dry_run.synthetic_input(whole, processor, modality)
        tower = hub.load_tower(name, modality, options)
    # timm's layers go by timm's own names, and not by those of the wrapper around them.
    prefix = "" if towers.is_timm(tower) else prefix
    return _Model(name, tower, modality, processor, prefix, by_frame, not options.trust_remote_code)


def _timm_processor(module: Any) -> Callable[..., dict]:
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return lambda images, **_: {"pixel_values": torch.stack([transform(x) for x in images])}


def _of_module(module: Any, inputs: Any, options: Options) -> _Model:
    """Wraps a user's module, with its own processor if the inputs are texts, files or images."""
    name = type(module).__name__
    origin = getattr(module, "name_or_path", "")
    if options.untrained:
        module = twin(module, options.seed)
    is_raw = media.is_file_name(inputs[0]) or isinstance(inputs[0], Image) or options.modality
    if options.transform is None and is_raw and towers.is_timm(module):
        modality, by_frame = _tower_modality(inputs, ("image",), options, name)
        return _Model(name, module, modality, _timm_processor(module), by_frame=by_frame)
    if options.transform is None and is_raw and origin:
        from prh_jax.extraction import hub

        modality, by_frame = _tower_modality(inputs, hub.modalities(module, name), options, name)
        tower = towers.tower(module, modality)
        with hub.quietly():
            processor = hub.processor(origin, tower, modality, options.trust_remote_code)
        # `layers` may name a classifier's head, so the whole of such a model has to run.
        if options.layers and options.layers[0] in dict(module.named_modules()):
            tower = module if tower is module.base_model else tower
        return _Model(name, tower, modality, processor, towers.path_to(tower, module), by_frame)
    return _Model(name, module)


Read = Callable[[Batch], dict[str, torch.Tensor]]


@torch.no_grad()  # which holds for one thread only
def _pooled(read: Read, batch: Batch) -> gathering.Pooled:
    return batch.rows, {name: x.numpy(force=True) for name, x in read(batch).items()}


def _in_turn(reads: Sequence[Read], batches: Iterable[Batch]) -> Iterator[gathering.Pooled]:
    """Deals the batches to a model's copies, which run at once. Each has one batch at a time."""
    running: collections.deque[Future[gathering.Pooled]] = collections.deque()
    with ThreadPoolExecutor(len(reads)) as pool:
        for read, batch in zip(itertools.cycle(reads), batches):
            if len(running) == len(reads):
                yield running.popleft().result()
            running.append(pool.submit(_pooled, read, batch))
        yield from (each.result() for each in running)


def _gather(
    reads: Sequence[Read], batches: Iterable[Batch], n: int, label: str
) -> dict[str, np.ndarray]:
    # A lone model stays in the caller's thread, and so under the caller's autocast, say.
    alone = (_pooled(reads[0], batch) for batch in batches)
    return gathering.gather(alone if len(reads) == 1 else _in_turn(reads, batches), n, label)


def _mean_over_frames(read: Read, count: int, size: int) -> Read:
    """Reads a batch in which each clip is `count` images, at most `size` images at a time."""

    def read_clips(batch: Batch) -> dict[str, torch.Tensor]:
        rows, parts = [each for each in batch.rows for _ in range(count)], []
        for start in range(0, len(rows), size):
            some = slice(start, start + size)
            arguments = {key: value[some] for key, value in batch.arguments.items()}
            mask = None if batch.mask is None else batch.mask[some]
            parts.append(read(Batch(rows[some], arguments, mask)))
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return {name: x.unflatten(0, (-1, count)).mean(dim=1) for name, x in whole.items()}

    return read_clips


def _features(
    model: _Model, inputs: Any, read: readers.Reader, options: Options
) -> tuple[dict[str, np.ndarray], list[str]]:
    n, label = len(inputs), model.name + " (untrained)" * options.untrained
    size = options.batch_size or torch_device.batch_size(model.modality or "image")
    size = size if read.may_batch else 1
    spare = torch_device.spare()[: n // (_BATCHES_A_COPY * size)] if model.may_copy else []
    reads = [read]
    for device in spare:
        with contextlib.suppress(torch.OutOfMemoryError, torch.AcceleratorError):  # it is in use
            reads.append(torch_device.copied(read, model.module, device))
    if model.modality == "text":
        texts = text_batches.Texts(model.module, model.processor, options.max_tokens)
        rows, cut = texts.tokenise(inputs)
        lone = sum(len(each) for tokens, each in rows.items() if len(tokens) == 1)
        notes = {
            f"{cut} of {n} texts were cut to {texts.limit} tokens for {model.name}.": cut,
            f"{lone} of {n} texts are one token for {model.name}, so its attention sink could not "
            "be left out of theirs.": lone and read.pooling == "mean_after_first",
        }
        features = _gather(reads, texts.batches(rows, size, read), n, label)
        return features, [note for note, applies in notes.items() if applies]
    threads = torch_device.preparing_threads()
    if model.modality == "audio":
        sounds = media_batches.Sounds(model.processor, options.sampling_rate)
        features = _gather(reads, media_batches.batches(inputs, sounds, size, threads), n, label)
        seconds, cut = sounds.limit / model.processor.sampling_rate, sum(sounds.cut)
        note = f"{cut} of {n} sounds were cut to {seconds:g} seconds for {model.name}."
        return features, [note] * bool(cut)
    if model.by_frame:
        count = options.frames
        prepare = functools.partial(media_batches.frames, model.processor, count)
        clips = media_batches.batches(inputs, prepare, max(size // count, 1), threads)
        return _gather([_mean_over_frames(x, count, size) for x in reads], clips, n, label), []
    if model.modality == "image":
        prepare = functools.partial(media_batches.photo, model.processor)
    elif model.modality == "video":
        prepare = functools.partial(media_batches.clip, model.module, model.processor)
    else:  # a user's transform need not be safe in threads
        prepare, threads = functools.partial(media_batches.tensors, options), 0
    return _gather(reads, media_batches.batches(inputs, prepare, size, threads), n, label), []


def _reader(model: _Model, inputs: Any, options: Options) -> readers.Reader:
    module, choices = model.module, (model.prefix, options.layers, options.pooling)
    if model.modality:
        return dry_run.make_reader(model.name, module, model.processor, model.modality, *choices)
    examples = dry_run.examples_from(module, inputs, options)
    return readers.reader(module, examples, towers.modality_of(module), *choices)


def _extract(model: _Model, inputs: Any, options: Options) -> Extracted:
    require(
        options.pooling != "flatten" or model.modality not in ("text", "audio"),
        "Texts and sounds differ in length, so they cannot be flattened; choose the pooling mean.",
    )
    with torch_device.placed(model.module), towers.evaluating(model.module):
        read = _reader(model, inputs, options)
        layers, notes = _features(model, inputs, read, options)
    parameters = sum(weight.numel() for weight in model.module.parameters())
    return Extracted(layers, parameters, read.pooling, tuple(notes))


def extract(source: Any, inputs: Any, options: Options) -> Extracted:
    """Loads, runs and frees the model, and leaves PyTorch's random state as it was."""
    inputs, is_name = kinds.as_sequence(inputs), media.is_file_name(source)
    torch_device.warn_of_unused_gpu()
    with torch.random.fork_rng(devices=[]):
        if is_name:
            model = _by_name(os.path.expanduser(source), inputs, options)
        else:
            model = _of_module(source, inputs, options)
        try:
            extracted = _extract(model, inputs, options)
        except torch.OutOfMemoryError:
            raise UserError(
                "The accelerator ran out of memory; lower batch_size, or choose dtype bfloat16."
            ) from None
    module = weakref.ref(model.module)
    del model
    # Only a model with a reference cycle needs the garbage collector, which takes half a second.
    if (is_name or options.untrained) and module() is not None:
        gc.collect()
    torch_device.release()
    return extracted
