"""Loads configs, processors and weights, from the Hugging Face Hub or a folder."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors

from prh_jax.backend import torch_device
from prh_jax.errors import UserError, require
from prh_jax.extraction import dry_run, towers
from prh_jax.extraction.records import MODALITIES, ModelInfo, Options

_WEIGHT_FILES = [
    name + suffix
    for name in ("model.safetensors", "pytorch_model.bin")
    for suffix in ("", ".index.json")
]
# Checkpoints often lack these, and no hidden state depends on them.
_UNUSED_WEIGHTS = ("pooler", "masked_spec_embed", "mask_token", "num_batches_tracked")
# Pairs of any encoder and any decoder, which `AutoModel` does not build.
_COMPOSITES = {
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech-encoder-decoder": "AutoModelForSpeechSeq2Seq",
    "vision-encoder-decoder": "AutoModelForImageTextToText",
}
_TOKENISER = re.compile(r"token|vocab|tekken|\.(model|spm)$")
# Files that do not affect the features: a trainer's state, notes, other frameworks' weights.
_NOT_THE_MODEL = re.compile(
    r"\..*|trainer_state.json|training_args.bin|optimizer.*|.*\.(md|log|pth?|h5|msgpack|onnx|ot)"
)


class _NoProcessor(UserError):
    """No processor was saved for a modality. The model's other towers may still be usable."""


def _where(name: str) -> tuple[str, dict[str, Any]]:
    """The repository or folder in NAME#revision, and the keyword that pins that revision."""
    repository, _, revision = (name, "", "") if os.path.exists(name) else name.partition("#")
    require(
        not (revision and os.path.isdir(repository)),
        f"{repository} is a folder, which has no revisions; leave out {revision}.",
    )
    return repository, {"revision": revision or None}


def _fetch(load: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
    """Calls one of transformers' functions that take a repository, at the name's revision."""
    repository, pinned = _where(name)
    return load(repository, *arguments, **pinned, **options)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' warnings about unused heads. `_check_weights` finds those that matter."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # As with our own bars, only a terminal shows the bar for loading weights.
    hook = logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None, "leave": False})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(name: str, error: Exception) -> str:

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    if caused_by(hub_errors.GatedRepoError):
        return f"{name} is gated; ask for access on its Hugging Face page, and run `hf auth login`."
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"{name} names no branch, tag or commit of that model; see its Hugging Face page."
    if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hugging Face Hub; check its spelling, "
            "or run `hf auth login` if it is private."
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder, is not in the cache, and could not be fetched from the "
            "Hugging Face Hub; check its spelling and the network."
        )
    if "trust_remote_code" in str(error):
        return (
            f"{name} can only be loaded by running its own code; read that code, and if you "
            "trust it set trust_remote_code."
        )
    if caused_by(ImportError) and re.search("timm|sentencepiece|protobuf", str(error).lower()):
        return f"{name} needs timm or sentencepiece; run `pip install 'prh_jax[extract]'`."
    return f"{name} cannot be loaded: {dry_run.first_sentence(error) or type(error).__name__}."


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turns the many exception types of transformers and its libraries into a `UserError`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "preprocessor_config.json" in str(error):
            raise _NoProcessor(
                f"{name} has no processor; save one beside the model with `save_pretrained`."
            ) from error
        raise UserError(_explain(name, error)) from error


def _config(name: str, trust_remote_code: bool) -> Any:
    require(not os.path.isfile(name), f"{name} is a file; give the folder that holds the model.")
    if os.path.isdir(name):
        require(
            os.path.isfile(os.path.join(name, "config.json")),
            f"The folder {name} has no config.json; give one that `save_pretrained` wrote.",
        )
    else:
        repository, _ = _where(name)
        is_path = os.path.isabs(name) or name.startswith(".") or repository.count("/") > 1
        require(not is_path, f"There is no folder {name}; check the model's path.")
    with _loading(name):
        config = _fetch(
            transformers.AutoConfig.from_pretrained, name, trust_remote_code=trust_remote_code
        )
    # timm saves its head's size here, and transformers then fails to build the model without one.
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)
    return config


def _auto_class(config: Any) -> Any:
    """The transformers class that builds this config's model: `AutoModel`, wherever that works."""
    own = getattr(config, "auto_map", None) or {}
    if own and "AutoModel" not in own and type(config) not in transformers.MODEL_MAPPING:
        return getattr(transformers, next((k for k in own if "AutoModel" in k), "AutoModel"))
    if config.model_type in _COMPOSITES:
        return getattr(transformers, _COMPOSITES[config.model_type])
    # `AutoModel` builds only the question encoder of DPR, and no lone text tower of CLIP.
    if not own and (config.model_type == "dpr" or type(config) not in transformers.MODEL_MAPPING):
        return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    return transformers.AutoModel


def _build(config: Any, trust_remote_code: bool, **options: Any) -> Any:
    auto = _auto_class(config)
    if issubclass(auto, transformers.PreTrainedModel):
        return auto._from_config(config, **options)
    return auto.from_config(config, trust_remote_code=trust_remote_code, **options)


def skeleton(name: str, trust_remote_code: bool) -> torch.nn.Module:
    """The model on the "meta" device: its architecture, with no memory for its weights."""
    config = _config(name, trust_remote_code)
    with _loading(name), torch.device("meta"):
        return _build(config, trust_remote_code, dtype=torch.float32)


def modalities(model: torch.nn.Module, name: str) -> tuple[str, ...]:
    found = tuple(kind for kind in MODALITIES if towers.tower(model, kind) is not None)
    require(
        found, f"{name} is a {type(model).__name__}, which reads no text, image, audio or video."
    )
    return found


def processor(name: str, tower: Any, modality: str, trust_remote_code: bool) -> Any:
    """The tokeniser, feature extractor, or processor of images or clips, for a model's tower."""

    def load(auto: Any, **options: Any) -> Any:
        return _fetch(auto.from_pretrained, name, trust_remote_code=trust_remote_code, **options)

    with _loading(name):
        if modality == "audio":
            return load(transformers.AutoFeatureExtractor)
        if modality == "video" and towers.takes(tower, "pixel_values_videos"):
            return load(transformers.AutoVideoProcessor)
        if modality in ("image", "video"):
            # Pillow always, so that installing torchvision does not change anyone's features.
            return load(transformers.AutoImageProcessor, backend="pil")
        is_bare = os.path.isdir(name) and not any(map(_TOKENISER.search, os.listdir(name)))
        tokenizer = None if is_bare else load(transformers.AutoTokenizer)
    # Without its files, transformers makes a tokeniser to which every word is unknown.
    if tokenizer is None or len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise _NoProcessor(
            f"{name} has no tokeniser; save one beside the model with `save_pretrained`."
        )
    return tokenizer


def _check_weights(name: str, model: Any, tower: torch.nn.Module, missing: set[str]) -> None:
    """Refuses a checkpoint that lacks weights: transformers draws them at random, and only logs."""
    used = {id(weight) for weight in tower.parameters()}
    lacking = [
        key
        for key, weight in model.named_parameters()
        if key in missing and id(weight) in used and not any(x in key for x in _UNUSED_WEIGHTS)
    ]
    if lacking:
        raise UserError(
            f"The checkpoint of {name} lacks {len(lacking)} of the model's weights, such as "
            f"{lacking[0]}; check that its config.json belongs to it."
        )


def load_tower(name: str, modality: str, options: Options) -> torch.nn.Module:
    """The part of the model that reads `modality`. An untrained one downloads no weights."""
    config = _config(name, options.trust_remote_code)
    dtype, trust = getattr(torch, options.dtype), options.trust_remote_code
    with _loading(name):
        if options.untrained:
            torch.default_generator.manual_seed(options.seed)
            if config.model_type == "timm_wrapper" and modality == "image":
                import timm

                # The wrapper would draw the weights again, by transformers' initialisers.
                arguments = config.model_args or {}
                return timm.create_model(config.architecture, num_classes=0, **arguments).to(dtype)
            return towers.tower(_build(config, trust, dtype=dtype), modality)
        model, report = _fetch(
            _auto_class(config).from_pretrained,
            name,
            config=config,
            output_loading_info=True,
            dtype=dtype,
            trust_remote_code=trust,
        )
    tower = towers.tower(model, modality)
    _check_weights(name, model, tower, set(report["missing_keys"]))
    return tower


def revision_of(name: str) -> str:
    """The commit of a repository, or a digest of the contents of a folder's files."""
    if not os.path.isdir(name):
        with _loading(name):
            return Path(_fetch(transformers.utils.cached_file, name, "config.json")).parent.name
    digests = []
    for path in sorted(Path(name).iterdir()):
        if path.is_file() and not _NOT_THE_MODEL.fullmatch(path.name):
            with path.open("rb") as file:
                digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:40]


def _fill_with_dummy_weights(model: Any) -> None:
    """Lets a `skeleton` run in little memory: all its matrices are views of one random vector."""
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            fill = torch.ones_like if key.endswith("var") else torch.zeros_like
            setattr(module, key, fill(buffer, device=torch_device.HOST))
        vars(module).pop("_is_hf_initialized", None)
    # This computes the buffers that no checkpoint holds, such as the positions' frequencies.
    model.initialize_weights()
    largest = max(weight.numel() for weight in model.parameters())
    noise = torch.randn(min(largest, 100_003), generator=torch.Generator().manual_seed(0))
    noise = (0.02 * noise).repeat(-(-largest // len(noise)))
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            view = noise[: weight.numel()].view(weight.shape).to(weight.dtype)
            is_scale = weight.ndim == 1 and not key.endswith("bias")
            setattr(module, key, torch.nn.Parameter(view + 0.5 if is_scale else view, False))


def inspect_model(name: str, trust_remote_code: bool) -> ModelInfo:
    """Does the dry run of each tower with dummy weights, so that none has to be downloaded."""
    with quietly(), torch.random.fork_rng(devices=[]):
        model = skeleton(name, trust_remote_code)
        processors, lacking, refusals = {}, [], {}
        for modality in modalities(model, name):
            try:
                tower = towers.tower(model, modality)
                processors[modality] = processor(name, tower, modality, trust_remote_code)
            except _NoProcessor as refusal:
                lacking.append(str(refusal))
            except UserError as refusal:
                # Otherwise SigLIP without sentencepiece would pass for an image-only model.
                if isinstance(refusal.__cause__, ImportError):
                    raise
                refusals[modality] = str(refusal)
        require(processors, next(iter([*refusals.values(), *lacking]), ""))
        remote = ", or they are not cached and the Hugging Face Hub cannot be reached"
        with _loading(name):
            require(
                any(_fetch(transformers.utils.has_file, name, file) for file in _WEIGHT_FILES),
                f"{name} has no weights that PyTorch reads, such as model.safetensors"
                f"{'' if os.path.isdir(name) else remote}.",
            )
            revision = revision_of(name)
            _fill_with_dummy_weights(model)
        widths = {}
        for modality, prepare in processors.items():
            tower = towers.tower(model, modality)
            try:
                with towers.evaluating(tower):
                    widths[modality] = dry_run.make_reader(name, tower, prepare, modality).widths
            except UserError as refusal:
                refusals[modality] = str(refusal)
    require(widths, next(iter(refusals.values()), ""))
    return ModelInfo(tuple(widths), revision, widths, refusals)
