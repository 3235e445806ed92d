"""Each family's layers, against plain hooks on one input at a time.

The tables say where a family's blocks and last norm are, and how it lays out and pools them.
`extract` is told none of this.
"""

import copy

import numpy as np
import pytest
from PIL import Image

torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

import tiny_models  # noqa: E402
from tiny_models import IDS, SEQ2SEQ, SIZES, T5, TEXT, VISION, pixels, tokenizer  # noqa: E402

from prh_jax import extraction  # noqa: E402
from prh_jax.errors import UserError  # noqa: E402

RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(tiny_models.WORDS, n)) for n in (3, 9, 1, 8, 7, 17)]
PHOTOS = [Image.fromarray(RANDOM.integers(256, size=(40, 50, 3), dtype=np.uint8)) for _ in range(3)]
SOUNDS = [RANDOM.normal(0, 0.1, n).astype(np.float32) for n in (3200, 9920, 3200)]
INPUTS = {"text": TEXTS, "image": PHOTOS, "audio": SOUNDS}


def saved(folder, model_type, processors, architecture="AutoModel", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    kind = getattr(hf, architecture)
    model = tiny_models.perturbed(getattr(kind, "from_config", kind)(config))
    for part in (model, *processors):
        part.save_pretrained(folder)
    return model


def assert_same(found, expected):
    """`expected` has each input's layers."""
    assert list(found) == list(expected[0])
    for name, values in found.items():
        right = np.stack([each[name] for each in expected])
        np.testing.assert_allclose(values, right, atol=1e-4 * np.abs(right).max(), err_msg=name)


def check(folder, modality, pooling, expected):
    info = extraction.inspect_model(folder)
    found = extraction.run(folder, INPUTS[modality], modality=modality)
    assert modality in info.modalities and found.pooling == pooling
    assert_same(found.layers, expected)
    if len(info.modalities) == 1:
        assert info.layers[modality] == {name: x.shape[1] for name, x in found.layers.items()}


def families(table, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in table]


BERT, LLAMA = TEXT | IDS, TEXT | IDS | {"num_key_value_heads": 2, "head_dim": 8}
BART = {"vocab_size": 14, **SEQ2SEQ}
GPT = {"vocab_size": 14, "n_embd": 16, "n_layer": 2, "n_head": 2, **IDS}
XLNET = {"vocab_size": 14, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 8, **IDS}
TWO = {"text_config": BERT, "vision_config": VISION}
MEAN, NO_SINK = "mean", "mean_after_first"
# The settings, the part that runs, its blocks, its last norm and its default pooling.
TEXT_FAMILIES = {
    "bert": (BERT, "", "encoder.layer", None, MEAN),
    "albert": (BERT | {"embedding_size": 8}, "", "encoder.albert_layer_groups", None, MEAN),
    "deberta-v2": (BERT, "", "encoder.layer", None, MEAN),
    "modernbert": (BERT | {"cls_token_id": 2, "sep_token_id": 3}, "", "layers", "final_norm", MEAN),
    "longformer": (BERT | {"attention_window": 4}, "", "encoder.layer", None, MEAN),
    "xlnet": (XLNET, "", "layer", None, MEAN),
    "dpr": (
        BERT | {"architecture": "DPRContextEncoder"},
        "ctx_encoder.bert_model",
        "encoder.layer",
        None,
        MEAN,
    ),
    "t5": (T5, "encoder", "block", "final_layer_norm", MEAN),
    "mbart": (BART, "encoder", "layers", "layer_norm", MEAN),
    "pegasus_x": (BART | {"block_size": 8}, "encoder", "layers", "layer_norm", MEAN),
    "gpt2": (GPT, "", "h", "ln_f", NO_SINK),
    "gpt_neox": (BERT, "", "layers", "final_layer_norm", NO_SINK),
    "bloom": (BERT, "", "h", "ln_f", NO_SINK),
    "opt": (BERT | {"ffn_dim": 8}, "decoder", "layers", "final_layer_norm", NO_SINK),
    "llama": (LLAMA | {"num_hidden_layers": 1}, "", "layers", "norm", NO_SINK),
    "gemma2": (LLAMA, "", "layers", "norm", NO_SINK),
    "mixtral": (LLAMA, "", "layers", "norm", NO_SINK),
    "mamba": (BERT, "", "layers", "norm_f", NO_SINK),
    "clip": (TWO, "text_model", "encoder.layers", "final_layer_norm", NO_SINK),
    "siglip": (TWO, "text_model", "encoder.layers", "final_layer_norm", MEAN),
}


@pytest.mark.parametrize("family", families(TEXT_FAMILIES, ["dpr", "pegasus_x", "llama", "siglip"]))
def test_text(family, tmp_path):
    settings, path, blocks, norm, pooling = TEXT_FAMILIES[family]
    part = saved(tmp_path, family, [tokenizer()], **settings).get_submodule(path)
    expected = []
    for ids in tokenizer()(TEXTS).input_ids:
        padded = ids + [0] * (24 - len(ids)) * (family == "siglip")
        states = tiny_models.hooked(part, {"input_ids": torch.tensor([padded])}, [blocks], [norm])
        real = slice(int(pooling == NO_SINK), len(ids))
        rows = {name: x[:, 0] if family == "xlnet" else x[0] for name, x in states.items()}
        expected.append({name: x[real].mean(dim=0) for name, x in rows.items()})
    check(tmp_path, "text", pooling, expected)


def test_siglip_is_summed_up_at_the_end_of_its_window(tmp_path):
    tower = saved(tmp_path, "siglip", [tokenizer()], **TWO).text_model
    ids = tokenizer()(TEXTS, padding="max_length", max_length=24, return_tensors="pt").input_ids
    found = extraction.run(tmp_path, TEXTS, pooling="last").layers["final"]
    with torch.no_grad():
        np.testing.assert_allclose(
            tower.head(torch.tensor(found)), tower(ids).pooler_output, atol=1e-4
        )


def test_a_token_keeps_the_type_that_its_tokeniser_gives_it(tmp_path):
    words = ["<pad>", "<unk>", "<cls>", "<sep>", *tiny_models.WORDS]
    names = ["input_ids", "token_type_ids", "attention_mask"]
    typed = hf.FunnelTokenizer(vocab={x: i for i, x in enumerate(words)}, model_input_names=names)
    model = saved(tmp_path, "bert", [typed], **BERT | {"type_vocab_size": 3, "vocab_size": 20})
    prepared = [typed(text, return_tensors="pt") for text in TEXTS]
    assert prepared[0]["token_type_ids"].any()
    states = [tiny_models.hooked(model, one) for one in prepared]
    check(tmp_path, "text", MEAN, [{k: x[0].mean(dim=0) for k, x in s.items()} for s in states])


@pytest.mark.slow
def test_a_short_text_does_not_change_how_bigbird_reads_a_long_one(tmp_path):
    sparse = BERT | {"block_size": 2, "num_random_blocks": 1, "sep_token_id": 3}
    saved(tmp_path, "big_bird", [tokenizer()], **sparse)
    expected = []
    for ids in tokenizer()(TEXTS).input_ids:
        states = tiny_models.hooked(hf.AutoModel.from_pretrained(tmp_path), torch.tensor([ids]))
        expected.append({name: x[0, : len(ids)].mean(dim=0) for name, x in states.items()})
    check(tmp_path, "text", MEAN, expected)


def first(x):
    return x[0]


def tokens(x):
    return x.flatten(0, -2).mean(dim=0)


def channels(x):
    """The norm of a pooled vector is given as one token."""
    return x.mean(dim=(1, 2)) if x.ndim == 3 else x[0]


STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
VIT = VISION | {"image_size": 32}
REGISTERS = VIT | {"num_register_tokens": 2}
TOWERS = {"text_config": BERT, "vision_config": VIT}
IMAGE_FAMILIES = {
    "vit": (VIT, "", "layers", "layernorm", first),
    "deit": (VIT, "", "layers", "layernorm", first),
    "beit": (VIT, "", "layers", "pooler.layernorm", first),
    "dinov2_with_registers": (REGISTERS, "", "encoder.layer", "layernorm", first),
    "dinov3_vit": (REGISTERS, "", "model.layer", "norm", first),
    "ijepa": (VIT, "", "layers", "layernorm", tokens),
    "clip": (TOWERS, "vision_model", "encoder.layers", "post_layernorm", first),
    "siglip": (TOWERS, "vision_model", "encoder.layers", "post_layernorm", tokens),
    "swin": (SWIN, "", "encoder.layers", "layernorm", tokens),
    "resnet": (STAGES | {"embedding_size": 8}, "", "encoder.stages", None, channels),
    # Its first maps are 8 x 8 x 8, so their shape does not show where the channels are.
    "convnext": (STAGES | {"num_stages": 2}, "", "encoder.stages", "layernorm", channels),
}


@pytest.mark.parametrize("family", families(IMAGE_FAMILIES, ["dinov3_vit", "convnext"]))
def test_images(family, tmp_path):
    settings, path, blocks, norm, pool = IMAGE_FAMILIES[family]
    part = saved(tmp_path, family, [pixels(32)], **settings).get_submodule(path)
    expected = []
    for photo in PHOTOS:
        states = tiny_models.hooked(part, pixels(32)(photo, return_tensors="pt"), [blocks], [norm])
        expected.append({name: pool(x[0]) for name, x in states.items()})
    check(tmp_path, "image", "cls" if pool is first else MEAN, expected)


WAVE = SIZES | {
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
WHISPER = BART | IDS | {"max_source_positions": 50, "decoder_start_token_id": 1}
STABLE = WAVE | {"do_stable_layer_norm": True}
AUDIO_FAMILIES = {
    "wav2vec2": (STABLE, "", "encoder.layers", "encoder.layer_norm"),
    "hubert": (WAVE, "", "encoder.layers", None),
    "wavlm": (WAVE, "", "encoder.layers", None),
    "whisper": (WHISPER, "encoder", "layers", "layer_norm"),
}


@pytest.mark.parametrize("family", families(AUDIO_FAMILIES, ["wav2vec2"]))
def test_sounds(family, tmp_path):
    settings, path, blocks, norm = AUDIO_FAMILIES[family]
    pads = family == "whisper"
    extractor = (
        hf.WhisperFeatureExtractor(chunk_length=1) if pads else hf.Wav2Vec2FeatureExtractor()
    )
    part = saved(tmp_path, family, [extractor], **settings).get_submodule(path)
    expected = []
    for wave in SOUNDS:
        one = extractor(wave, sampling_rate=16000, return_tensors="pt")
        states = tiny_models.hooked(part, one, [blocks], [norm])
        real = slice(len(wave) // 320 if pads else None)
        expected.append({name: x[0, real].mean(dim=0) for name, x in states.items()})
    check(tmp_path, "audio", MEAN, expected)


def patches(x):
    """After one register. The norm of a pooled vector is given as one token."""
    return x[min(1, len(x) - 1) :].mean(dim=0)


SMALL = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2}
PIT = {"img_size": 32, "base_dims": [4, 4, 4], "depth": [1, 1, 1]}
TNT = {
    "img_size": 32,
    "embed_dim": 16,
    "depth": 2,
    "inner_dim": 8,
    "num_heads_inner": 2,
    "num_heads_outer": 2,
}
SWIN_TIMM = {
    "img_size": 32,
    "embed_dim": 8,
    "depths": (1, 1),
    "num_heads": (1, 2),
    "window_size": 2,
}
# The settings, the blocks, the last norm, and how to pool the blocks and the norm.
TIMM_FAMILIES = {
    "vit_tiny_patch16_224": (SMALL, "blocks", "norm", first, first),
    "deit_tiny_distilled_patch16_224": (SMALL, "blocks", "norm", first, first),
    "vit_wee_patch16_reg1_gap_256": (SMALL, "blocks", "fc_norm", patches, first),
    "cait_xxs24_224": (SMALL, "blocks", "norm", tokens, first),
    "xcit_nano_12_p16_224": (SMALL, "blocks", "norm", tokens, first),
    "pit_ti_224": (PIT, "transformers", "norm", channels, first),
    "tnt_s_patch16_224": (TNT, "blocks", "norm", first, first),
    "swin_tiny_patch4_window7_224": (SWIN_TIMM, "layers", "norm", tokens, tokens),
    "test_convnext": ({}, "stages", "head.norm", channels, channels),
    "test_efficientnet": ({}, "blocks", "bn2", channels, channels),
    "test_nfnet": ({}, "stages", None, channels, None),
}


@pytest.mark.parametrize("family", families(TIMM_FAMILIES, ["cait_xxs24_224", "pit_ti_224"]))
def test_timm(family):
    settings, blocks, norm, pool, pool_final = TIMM_FAMILIES[family]
    torch.manual_seed(0)
    model = tiny_models.perturbed(timm.create_model(family, **settings))
    inputs, expected = torch.randn(3, 3, 32, 32), []
    for one in inputs:
        states = tiny_models.hooked(model, one[None], [blocks], [norm], int("tnt" in family))
        expected.append(
            {k: (pool_final if k == "final" else pool)(x[0]) for k, x in states.items()}
        )
    assert_same(extraction.extract(model, inputs), expected)


@pytest.mark.slow
def test_cvt_whose_stages_embed_their_own_input(tmp_path):
    settings = {"embed_dim": [4, 6, 10], "num_heads": [1, 1, 1], "depth": [1, 2, 3]}
    model = saved(tmp_path, "cvt", [pixels(32)], **settings)
    expected = []
    for photo in PHOTOS:
        one = pixels(32)(photo, return_tensors="pt")
        states = tiny_models.hooked(model, one, ["encoder.stages"], [])
        with torch.no_grad():
            states["layer0"] = model.encoder.stages[0].embedding(one["pixel_values"])
        expected.append({name: channels(x[0]) for name, x in states.items()})
    check(tmp_path, "image", MEAN, expected)


@pytest.mark.slow
def test_poolformer_which_lists_only_its_stages(tmp_path):
    settings = STAGES | {"num_encoder_blocks": 2, "depths": [2, 1]}
    model = saved(tmp_path, "poolformer", [pixels(32)], **settings)
    model.blocks = torch.nn.ModuleList(block for stage in model.encoder.block for block in stage)
    expected = []
    for photo in PHOTOS:
        states = tiny_models.hooked(model, pixels(32)(photo, return_tensors="pt"), ["blocks"], [])
        expected.append({name: channels(x[0]) for name, x in states.items()})
    check(tmp_path, "image", MEAN, expected)


@pytest.mark.parametrize(
    ("family", "processor"),
    [("llava_next", "LlavaNextImageProcessorPil"), ("smolvlm", "SmolVLMImageProcessorPil")],
)
def test_a_model_that_tiles_its_photos_is_refused_for_images_alone(family, processor, tmp_path):
    vision = VISION | {"model_type": "clip_vision_model"} if family == "llava_next" else VISION
    processors = [tokenizer(), getattr(hf, processor)()]
    saved(tmp_path, family, processors, text_config=LLAMA, vision_config=vision, **IDS)
    info = extraction.inspect_model(tmp_path)
    assert info.modalities == ("text",) and "several tiles" in info.refusals["image"]
    assert list(extraction.run(tmp_path, TEXTS).layers) == ["layer0", "layer1", "layer2", "final"]
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="several tiles"):
        extraction.run(tmp_path, PHOTOS)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bros", BERT, "cannot be run on text alone"),
        ("squeezebert", BERT | {"embedding_size": 16}, "cannot be told from its other parts"),
    ],
)
def test_what_cannot_be_read_is_refused_on_inspection(family, settings, message, tmp_path):
    saved(tmp_path, family, [tokenizer()], **settings)
    with pytest.raises(UserError, match=message):
        extraction.inspect_model(tmp_path)
