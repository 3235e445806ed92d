"""`extract` against each model run on one input at a time, with no padding to get wrong."""

import functools
import gc
import http.server
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from PIL import Image

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import tiny_models  # noqa: E402
from torch import nn  # noqa: E402

from prh_jax import (  # noqa: E402
    extract,
    extraction,
)
from prh_jax.errors import UserError  # noqa: E402

RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(tiny_models.WORDS, n)) for n in (3, 9, 1, 8, 7, 10, 3, 6)]
PHOTOS = [RANDOM.integers(256, size=(h, w, 3), dtype=np.uint8) for h, w in [(20, 50), (33, 9)] * 2]
SOUNDS = [RANDOM.normal(0, 0.1, n).astype(np.float32) for n in (3200, 9700, 3200, 16000)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, *tiny_models.save(kind, folder)

    return save


def alone(module, prepared, pool):
    """Each input's layers, as plain hooks see them, pooled in float64."""
    states = [tiny_models.hooked(module, one) for one in prepared]
    return {
        name: np.stack([pool(state[name][0].double().numpy()) for state in states])
        for name in states[0]
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in found.items():
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, expected[name], atol=2e-5, rtol=1e-5)


def tokens(tokenizer, texts, **options):
    return [{"input_ids": torch.tensor([tokenizer(text, **options).input_ids])} for text in texts]


def images(processor):
    return [processor(Image.fromarray(photo), return_tensors="pt") for photo in PHOTOS]


POOLS = {
    "mean": lambda x: x.mean(axis=0),
    "max": lambda x: x.max(axis=0),
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
    "mean_after_first": lambda x: x[min(1, len(x) - 1) :].mean(axis=0),
}


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "convbert", "gpt2", "half", "t5", "t5 encoder", "bart"]
)
def test_a_batch_of_texts_gives_what_each_gives_alone(saved, kind):
    folder, model, tokenizer = saved(kind)
    if kind == "half":
        model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    part = model.get_encoder() if kind in ("t5", "t5 encoder", "bart") else model
    expected = alone(part, tokens(tokenizer, TEXTS), POOLS["mean"])
    assert len(expected) == 3 + (kind in ("gpt2", "half", "t5", "t5 encoder"))
    assert_same(extract(folder, TEXTS, pooling="mean"), expected)


@pytest.mark.parametrize("pooling", ["max", "cls", "last", "mean_after_first"])
@pytest.mark.filterwarnings("ignore:1 of 8 texts are one token")
def test_no_pooling_reads_the_padding(saved, pooling):
    folder, model, tokenizer = saved("gpt2")
    expected = alone(model, tokens(tokenizer, TEXTS), POOLS[pooling])
    assert_same(extract(str(folder), TEXTS, pooling=pooling, batch_size=3), expected)


@pytest.mark.parametrize(("kind", "is_padded"), [("bert", True), ("convbert", False)])
def test_texts_are_padded_in_16_bits_too_unless_padding_leaks(saved, kind, is_padded, monkeypatch):
    from prh_jax.extraction.text_batches import Texts

    trial, verdicts = Texts._ignores_padding, []
    monkeypatch.setattr(Texts, "_ignores_padding", lambda *x: verdicts.append(trial(*x)))
    extract(saved(kind)[0], TEXTS, dtype="bfloat16")
    assert verdicts == [is_padded]


def test_inputs_that_are_prepared_ahead_keep_their_order_and_their_errors(saved, monkeypatch):
    from prh_jax.backend import torch_device

    folder, photos = saved("vit")[0], PHOTOS * 5
    expected = extract(folder, photos, batch_size=2)
    monkeypatch.setattr(torch_device, "preparing_threads", lambda: 3)
    assert_same(extract(folder, photos, batch_size=2), expected)
    with pytest.raises(UserError, match="Input 20 is not an image"):
        extract(folder, [*photos, np.zeros((2, 9, 9, 9)), *photos], batch_size=2)


@pytest.mark.parametrize(
    ("kind", "inputs"), [("gpt2", TEXTS[3:] + TEXTS[:2]), ("vit", PHOTOS), ("wav2vec2", SOUNDS)]
)
def test_copies_on_other_accelerators_share_the_batches(saved, kind, inputs, monkeypatch):
    from prh_jax.backend import torch_device
    from prh_jax.extraction import pipeline

    folder, inputs = saved(kind)[0], inputs * 2
    expected, pooled, modules = extract(folder, inputs, batch_size=1), pipeline._pooled, set()
    monkeypatch.setattr(torch_device, "spare", lambda: [torch_device.HOST] * 2)
    monkeypatch.setattr(
        pipeline, "_pooled", lambda read, x: modules.add(read.module) or pooled(read, x)
    )
    assert_same(extract(folder, inputs, batch_size=1), expected)
    assert len(modules) == 3


def test_a_copy_leaves_no_tensor_behind_and_the_model_where_it_was(saved):
    from prh_jax.backend import torch_device

    model = saved("bert")[1]
    (copy,) = torch_device.copied([model], model, torch.device("meta"))
    for module, device in ((model, "cpu"), (copy, "meta")):
        assert {x.device.type for x in (*module.parameters(), *module.buffers())} == {device}


def test_a_gpu_that_pytorch_cannot_use_is_named(monkeypatch):
    from prh_jax.backend import process, torch_device

    monkeypatch.setattr(process, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch_device, "best", lambda: torch_device.HOST)
    with pytest.warns(RuntimeWarning, match="PyTorch .* cannot use it"):
        extract(nn.Sequential(nn.Linear(3, 2)), np.ones((4, 3), "f"), layers=["0"])


def test_equal_texts_get_equal_rows_whatever_holds_them(saved):
    column = pd.Series(TEXTS * 2, index=range(99, 83, -1))
    found = extract(saved("bert")[0], column, batch_size=3, layers=["layer2", "layer0"])
    assert list(found) == ["layer2", "layer0"]
    np.testing.assert_array_equal(found["layer2"][:8], found["layer2"][8:])
    np.testing.assert_allclose(
        found["layer2"][:8], extract(saved("bert")[0], np.array(TEXTS))["layer2"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [("bert", {}, 24), ("roberta", {}, 23), ("t5", {"max_tokens": 9}, 9)],
)
def test_long_texts_are_cut_and_counted(saved, kind, options, limit):
    folder, model, tokenizer = saved(kind)
    texts = ["a b " * 500, "c " * (limit - 2), "d " * (limit - 1), "e"]
    with pytest.warns(UserWarning, match=f"2 of 4 texts were cut to {limit} tokens"):
        found = extract(folder, texts, **options)
    prepared = tokens(tokenizer, texts, truncation=True, max_length=limit)
    assert_same(found, alone(model.encoder if kind == "t5" else model, prepared, POOLS["mean"]))


@pytest.mark.parametrize(
    ("kind", "pooling"), [("vit", "cls"), ("dinov2", "cls"), ("swin", "mean"), ("resnet", "mean")]
)
def test_vision_models_have_their_own_default_pooling(saved, kind, pooling, tmp_path):
    folder, model, processor = saved(kind)
    pool = (lambda x: x.mean(axis=(1, 2))) if kind == "resnet" else POOLS[pooling]
    Image.fromarray(PHOTOS[0]).save(tmp_path / "0.png")
    mixed = [str(tmp_path / "0.png"), Image.fromarray(PHOTOS[1]), PHOTOS[2] / 255]
    mixed.append(torch.from_numpy(PHOTOS[3]).permute(2, 0, 1))
    found = extraction.run(folder, mixed, batch_size=3)
    assert found.pooling == pooling
    assert_same(found.layers, alone(model, images(processor), pool))


@pytest.mark.parametrize("pooling", ["cls", "flatten"])
def test_a_masked_autoencoder_sees_the_whole_photo(saved, pooling):
    folder, _, processor = saved("mae")
    whole = transformers.AutoModel.from_pretrained(folder, mask_ratio=0.0)
    in_order = [{**one, "noise": torch.arange(4.0)[None]} for one in images(processor)]
    expected = alone(whole, in_order, POOLS.get(pooling, np.ravel))
    model = transformers.AutoModel.from_pretrained(folder)
    pixels = torch.cat([one["pixel_values"] for one in in_order])
    assert_same(extract(folder, PHOTOS, pooling=pooling), expected)
    assert_same(extract(model, PHOTOS, pooling=pooling, modality="image"), expected)
    assert_same(extract(model, pixels, pooling=pooling), expected)
    assert model(pixels).last_hidden_state.shape[1] == 2


def test_a_layer_before_the_class_token_is_averaged(saved):
    folder, model, processor = saved("dinov2")
    found = extract(folder, PHOTOS, layers=["embeddings.patch_embeddings", "encoder.layer.1"])
    pixels = torch.cat([one["pixel_values"] for one in images(processor)])
    with torch.no_grad():
        expected = {
            "embeddings.patch_embeddings": model.embeddings.patch_embeddings(pixels).mean(1)
        }
    expected["encoder.layer.1"] = alone(model, images(processor), POOLS["cls"])["layer2"]
    assert_same(found, expected)


def test_the_default_pooling_of_a_decoder_leaves_out_its_first_token(saved):
    folder, model, tokenizer = saved("gpt2")
    found = extraction.run(folder, TEXTS)
    assert_same(found.layers, alone(model, tokens(tokenizer, TEXTS), POOLS["mean_after_first"]))
    assert found.pooling == "mean_after_first"
    assert [note[:26] for note in found.notes] == ["1 of 8 texts are one token"]
    assert extraction.run(folder, TEXTS, untrained=True).pooling == found.pooling


def test_padding_that_a_transform_adds_is_not_pooled(saved):
    _, model, tokenizer = saved("bert")

    def transform(text):
        return tokenizer(text, padding="max_length", max_length=20)

    expected = alone(model, tokens(tokenizer, TEXTS), POOLS["mean"])
    assert_same(extract(model, TEXTS, transform=transform), expected)


def test_the_inputs_choose_the_tower(saved):
    folder, model, tokenizer, processor = saved("clip")
    assert extraction.inspect_model(folder).modalities == ("text", "image")
    text, image = extraction.run(folder, TEXTS), extraction.run(folder, PHOTOS)
    pool = POOLS["mean_after_first"]
    assert_same(text.layers, alone(model.text_model, tokens(tokenizer, TEXTS), pool))
    assert_same(image.layers, alone(model.vision_model, images(processor), POOLS["cls"]))
    assert image.parameters == sum(weight.numel() for weight in model.vision_model.parameters())
    named = extract(folder, PHOTOS, layers=["vision_model.encoder.layers.0"])
    assert_same(named, {"vision_model.encoder.layers.0": image.layers["layer1"]})


def test_padded_patches_are_left_out(saved):
    folder, model, processor = saved("siglip2")
    assert extraction.inspect_model(folder).modalities == ("image",)
    found = extract(folder, PHOTOS)["layer2"]
    for row, one in enumerate(images(processor)):
        count = int(one["pixel_attention_mask"].sum())
        assert count < 25
        expected = alone(model.vision_model, [one], lambda x, count=count: x[:count].mean(axis=0))
        np.testing.assert_allclose(found[row], expected["layer2"][0], atol=1e-5)


def test_whisper_is_averaged_over_the_frames_that_hold_sound(saved):
    folder, model, extractor = saved("whisper")
    with pytest.warns(UserWarning, match="1 of 5 sounds were cut to 1 seconds"):
        found = extract(folder, [*SOUNDS, np.tile(SOUNDS[3], 2)])
    for row, frames in enumerate([10, 31, 10, 50, 50]):
        one = extractor(SOUNDS[min(row, 3)], sampling_rate=16000, return_tensors="pt")
        expected = alone(model.model.encoder, [one], lambda x, end=frames: x[:end].mean(axis=0))
        assert_same({name: x[row : row + 1] for name, x in found.items()}, expected)


def test_wav2vec2_is_never_padded(saved):
    folder, model, extractor = saved("wav2vec2")
    prepared = [extractor(wave, sampling_rate=16000, return_tensors="pt") for wave in SOUNDS]
    assert_same(extract(folder, SOUNDS), alone(model, prepared, POOLS["mean"]))


@pytest.mark.parametrize(("kind", "inputs"), [("gpt2", TEXTS[3:]), ("resnet", PHOTOS)])
def test_an_untrained_twin_depends_on_the_seed_and_not_on_the_weights(
    saved, kind, inputs, tmp_path
):
    folder = saved(kind)[0]
    bare = shutil.copytree(
        folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    first = extract(folder, inputs, untrained=True)
    assert_same(extract(bare, inputs, untrained=True), first)
    for other in (extract(folder, inputs), extract(folder, inputs, untrained=True, seed=1)):
        assert not np.allclose(other["layer2"], first["layer2"], atol=1e-3)


def test_a_run_leaves_no_model_and_no_setting_behind(saved):
    def state():
        found = (each for each in gc.get_objects() if type(each) is transformers.ViTModel)
        models = sum(not model.embeddings.cls_token.is_meta for model in found)
        settings = torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32, torch.get_num_threads()
        return (
            models,
            settings,
            transformers.logging.get_verbosity(),
            torch.get_rng_state().tolist(),
        )

    folder = saved("vit")[0]
    gc.collect()
    before = state()
    extraction.inspect_model(folder)
    extract(folder, PHOTOS)
    extract(folder, PHOTOS, untrained=True)
    assert state() == before


def test_a_loaded_transformers_model_finds_its_own_tokeniser(saved):
    folder = saved("bert")[0]
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    expected = extract(folder, TEXTS)
    assert_same(extract(model, TEXTS), expected)
    named = extract(model, TEXTS, layers=["bert.embeddings", "cls"])
    np.testing.assert_allclose(named["bert.embeddings"], expected["layer0"], atol=1e-5)
    assert named["cls"].shape == (8, 14)
    assert not np.allclose(extract(model, TEXTS, untrained=True)["layer0"], expected["layer0"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.offset = nn.Parameter(torch.full((3, 1, 1), 0.5))
        self.conv, self.norm = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout()
        self.head, self.unused = nn.Linear(5, 4), nn.Linear(1, 1)

    def forward(self, x):
        x = self.drop(self.relu(self.norm(self.conv(x + self.offset))))
        return self.relu(self.head(x.mean(dim=(2, 3))))


def test_a_plain_module_is_read_at_named_layers_and_left_as_it_was():
    network, x = Network(), RANDOM.normal(size=(11, 3, 7, 7))
    network.drop.eval()
    found = extract(network, x, layers=["norm", "head"], batch_size=4)
    assert network.training and not network.drop.training and not network.norm.running_mean.any()
    assert not any(layer._forward_hooks for layer in network.modules())
    with torch.no_grad():
        maps = network.eval().norm(network.conv(torch.tensor(x).float() + 0.5))
        head = network.head(maps.relu().mean(dim=(2, 3)))
    assert head.min() < 0
    assert_same(found, {"norm": maps.mean(dim=(2, 3)), "head": head})
    flat = extract(network, torch.tensor(x), layers=["norm"], pooling="flatten")
    assert_same(flat, {"norm": maps.flatten(1)})


def test_the_axis_of_a_sequence_is_found_from_the_layer_that_made_it():
    network = nn.Sequential(nn.Conv1d(2, 6, 1), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    x = torch.tensor(RANDOM.normal(size=(3, 2, 6)), dtype=torch.float32)
    with torch.no_grad():
        expected = {"1": network[:2](x).mean(dim=2), "3": network(x).mean(dim=1)}
    assert_same(extract(network, x, layers=["1", "3"]), expected)


def test_cudnn_is_in_full_float32_and_a_module_may_set_its_flags():
    cudnn, seen = torch.backends.cudnn, set()

    class Switching(nn.Linear):
        def forward(self, x):
            seen.update([cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision])
            with cudnn.flags(enabled=False):
                return super().forward(x)

    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.allow_tf32
    extract(nn.Sequential(Switching(3, 2)), np.eye(3, dtype="f"), layers=["0"])
    assert seen and "tf32" not in seen
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.allow_tf32) == before


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8)

    def forward(self, x):
        return self.block(x.transpose(0, 1))


@pytest.mark.parametrize(("length", "size"), [(8, 8), (2, 2), (4, 3), (1, 8), (8, 1)])
def test_a_layer_may_put_its_tokens_before_the_batch(length, size):
    network, x = TokensFirst().eval(), torch.randn(16, length, 4)
    with torch.no_grad():
        expected = {"block": torch.cat([network(one[None]).mean(dim=0) for one in x])}
    assert_same(extract(network, x, layers=["block"], batch_size=size), expected)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize(
    ("layer", "n", "message"),
    [
        (nn.TransformerEncoderLayer(4, 2, 8), 8, "mixes the inputs of a batch"),
        (nn.TransformerEncoderLayer(4, 2, 8), 1, "mixes the inputs of a batch"),
        (nn.LSTM(4, 3), 8, "mixes the inputs of a batch"),
        (nn.Flatten(0, 1), 8, "no axis for the batch"),
        (Noisy(4, 3), 8, "draws random numbers"),
    ],
)
def test_a_layer_that_gives_an_input_no_features_of_its_own_is_refused(layer, n, message):
    assert message in refusal(extract, nn.Sequential(layer), torch.randn(n, 8, 4), layers=["0"])


def test_a_plain_module_takes_photos_through_a_transform(tmp_path):
    def transform(image):
        return np.array(image).transpose(2, 0, 1) / 255

    paths = [tmp_path / f"{i}.png" for i in range(len(PHOTOS))]
    for photo, path in zip(PHOTOS, paths, strict=True):
        Image.fromarray(photo).save(path)
    expected = extract(Network(), list(map(transform, PHOTOS)), layers=["head"])
    assert_same(extract(Network(), paths, layers=["head"], transform=transform), expected)


def test_the_twin_of_a_plain_module_keeps_nothing_that_was_learned():
    network, trained, x = Network(), Network(), RANDOM.normal(size=(4, 3, 7, 7))
    for tensor in trained.state_dict().values():
        tensor += 1
    twins = [extract(each, x, layers=["head"], untrained=True) for each in (network, trained)]
    assert_same(*twins)
    assert (trained.offset == 1.5).all()
    other = extract(network, x, layers=["head"], untrained=True, seed=1)
    assert not np.allclose(other["head"], twins[0]["head"])


class Shifted(nn.Module):
    def __init__(self, name, values):
        super().__init__()
        self.name = name
        self.register_buffer(name, values)

    def forward(self, x):
        return x + getattr(self, self.name)


def test_a_twin_resets_trained_buffers_and_keeps_fixed_ones():
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3)
    for buffer in frozen.buffers():
        buffer += torch.rand(3)
    table, mask = torch.arange(7.0).sin(), torch.ones(7, 7).tril()
    network = nn.Sequential(frozen, Shifted("pe", table), Shifted("bias", mask))
    x = torch.randn(4, 3, 7, 7)
    found = extract(network, x, layers=["2"], pooling="flatten", untrained=True)
    assert_same(found, {"2": (x / (1 + frozen.eps) ** 0.5 + table + mask).flatten(1)})
    network.append(Shifted("centres", torch.rand(7)))
    message = refusal(extract, network, x, layers=["2"], untrained=True)
    assert "'3.centres' may hold trained numbers" in message


@pytest.mark.parametrize(
    ("name", "changes"),
    [("test_resnet", {}), ("test_vit", {}), ("test_convnext", {"dims": (16, 24, 40, 56)})],
)
def test_the_twin_of_a_timm_model_is_as_timm_builds_it(name, changes, tmp_path):
    timm = pytest.importorskip("timm")
    from prh_jax.extraction.untrained import twin

    trained = tiny_models.perturbed(timm.create_model(name, **changes))
    torch.manual_seed(3)
    fresh = timm.create_model(name, num_classes=0, **changes)
    timm.models.save_for_hf(trained, tmp_path, model_args=changes, safe_serialization=True)
    photos = list(map(Image.fromarray, PHOTOS[:2]))
    assert_same(extract(tmp_path, photos, untrained=True, seed=3), extract(fresh, photos))
    found = twin(trained, 0).state_dict()
    for key, expected in fresh.state_dict().items():
        if expected.min() == expected.max():
            assert torch.equal(found[key], expected), key
        elif expected.numel() > 500:
            assert 0.8 < found[key].std() / expected.std() < 1.2, key


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_timm_models_as_modules_and_as_folders(name, tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    photos = list(map(Image.fromarray, PHOTOS))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        last = model.forward_features(torch.stack(list(map(transform, photos))))
        found = extract(model, photos)
        ours = torch.from_numpy(list(found.values())[-1])
        if name == "test_vit":
            assert len(found) == len(model.blocks) + 2
            np.testing.assert_allclose(ours, last[:, 0], atol=1e-4)
        else:
            np.testing.assert_allclose(ours, last.mean(dim=(2, 3)), atol=1e-4)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert extraction.inspect_model(tmp_path).modalities == ("image",)
    assert_same(extract(tmp_path, photos), found)
    for source in (model, tmp_path):
        twin = extract(source, photos, untrained=True, seed=1)
        assert list(twin) == list(found) and not np.allclose(twin["layer1"], found["layer1"])


def refusal(function, *arguments, **options):
    with pytest.raises(UserError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "message"),
    [
        ("bert", "a b", {}, "give a list"),
        ("bert", [], {}, "no inputs"),
        ("bert", ["a", float("nan")], {}, "Input 1 is nan"),
        ("bert", PHOTOS, {}, "reads text"),
        ("bert", TEXTS, {"pooling": "avg"}, "choose from mean, cls"),
        ("bert", TEXTS, {"pooling": "flatten"}, "cannot be flattened"),
        ("bert", TEXTS, {"batch_size": 0}, "batch_size is 0"),
        ("bert", TEXTS, {"layers": ["layer3"]}, "layer0 to layer2"),
        ("bert", TEXTS, {"layers": ["encoder.layers.0"]}, "'encoder.layer.0'"),
        ("gpt2", ["a", ""], {}, "Input 1, '', has no tokens"),
        ("vit", TEXTS, {}, "reads image, and the first input is text"),
        ("vit", [PHOTOS[0], "gone.jpg"], {}, "Input 1, gone.jpg, does not exist"),
        ("vit", [PHOTOS[0] / 99 - 1], {}, "not yet normalised"),
        ("resnet", PHOTOS, {"pooling": "cls"}, "has no 'cls' token"),
        ("swin", PHOTOS, {"pooling": "cls"}, "has no 'cls' token"),
        ("bert", TEXTS, {"layers": ["final"]}, "There is no final"),
        ("wav2vec2", [SOUNDS[0][:50]], {}, "less than 25 ms"),
        (None, np.ones((2, 3, 7, 7)), {}, "such as ['conv', 'norm'"),
        (None, np.ones((2, 3, 7, 7)), {"layers": ["relu"]}, "runs more than once"),
        (None, np.ones((2, 3, 7, 7)), {"layers": ["unused"]}, "never called"),
        (None, np.full((2, 3, 7, 7), np.nan), {"layers": ["conv"]}, "not finite at conv"),
        (None, TEXTS, {"layers": ["conv"]}, "a transform"),
    ],
)
def test_bad_input_gets_one_line(saved, kind, inputs, options, message):
    model = saved(kind)[0] if kind else Network()
    assert message in refusal(extract, model, inputs, **options)


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def test_inspection_tells_the_widths_and_notices_new_weights(saved, tmp_path):
    folder = shutil.copytree(saved("resnet")[0], tmp_path / "copy")
    info = extraction.inspect_model(folder)
    assert info.layers["image"] == {k: x.shape[1] for k, x in extract(folder, PHOTOS).items()}
    assert extraction.inspect_model(folder) == info
    transformers.ResNetModel(saved("resnet")[1].config).save_pretrained(folder)
    assert extraction.inspect_model(folder).revision != info.revision
    speech = extraction.inspect_model(saved("whisper")[0])
    assert speech.modalities == ("audio",) and list(speech.layers["audio"].values()) == [16] * 4


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_folder_is_known_by_its_contents_and_not_by_its_times(saved, tmp_path, file):
    first, second = (shutil.copytree(saved("bert")[0], tmp_path / run / "final") for run in "12")
    revision = extraction.inspect_model(first).revision
    os.utime(second / file, (0, 0))
    (second / "optimizer.pt").write_text("state")
    assert extraction.inspect_model(second).revision == revision
    content, times = (first / file).read_bytes(), (first / file).stat()
    is_text = file.endswith("json")
    content = content.replace(b"\n", b" ") if is_text else content[:-1] + bytes([content[-1] ^ 1])
    (second / file).write_bytes(content)
    os.utime(second / file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert extraction.inspect_model(second).revision != revision


def test_a_tower_is_not_dropped_for_want_of_a_package(saved, monkeypatch):
    def load(*_, **__):
        raise ImportError("SiglipTokenizer requires the SentencePiece library")

    folder = saved("clip")[0]
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load)
    assert "needs timm or sentencepiece" in refusal(extraction.inspect_model, folder)


@pytest.mark.parametrize(
    ("kind", "removed", "message"),
    [
        ("bert", "config.json", "has no config.json"),
        ("bert", "tokenizer*", "has no tokeniser"),
        ("bert", "*.safetensors", "has no weights"),
        ("vit", "preprocessor*", "has no processor"),
        ("whisper", "preprocessor*", "has no processor"),
    ],
)
def test_an_incomplete_folder_fails_before_any_work(saved, tmp_path, kind, removed, message):
    folder = shutil.copytree(saved(kind)[0], tmp_path / "m", ignore=shutil.ignore_patterns(removed))
    assert message in refusal(extraction.inspect_model, folder)


def test_a_checkpoint_that_does_not_fill_the_model_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("bert")[0], tmp_path / "copy")
    edit_config(folder, num_hidden_layers=3)
    assert "such as encoder.layer.2." in refusal(extract, folder, TEXTS)
    (folder / "model.safetensors").write_bytes(b"half a download")
    assert "cannot be loaded" in refusal(extract, folder, TEXTS)
    assert "There is no folder" in refusal(extract, tmp_path / "gone", TEXTS)


OWN_CODE = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnModel(transformers.BertModel):
    config_class = OwnConfig
"""


def test_a_repository_runs_its_own_code_only_when_asked(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    folder, ran = shutil.copytree(saved("bert")[0], tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
    assert "its own code" in refusal(extraction.inspect_model, folder)
    assert "its own code" in refusal(extract, folder, TEXTS, untrained=True)
    assert not ran.exists()
    assert_same(extract(folder, TEXTS, trust_remote_code=True), extract(saved("bert")[0], TEXTS))
    assert ran.exists()


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_what_the_hub_refuses_is_explained(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        program = (
            "from huggingface_hub import constants\n"
            "from prh_jax.extraction import inspect_model\n"
            "for name in ('some/gated', 'some/typo', 'some/uncached'):\n"
            "    constants.HF_HUB_OFFLINE = name == 'some/uncached'\n"
            "    try: inspect_model(name)\n"
            "    except ValueError as error: print(error)"
        )
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    gated, typo, uncached = done.stdout.splitlines()
    assert "is gated" in gated and "neither a folder nor a model" in typo
    assert "is not in the cache" in uncached


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "transformers")
    assert "pip install 'prh_jax[extract]'" in refusal(extract, "any/model", TEXTS)
