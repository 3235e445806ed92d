"""Small models with random weights, saved with their processors as the Hub's are."""

import torch
import transformers as hf

WORDS = list("abcdefghij")
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
TEXT = {"vocab_size": 14, "max_position_embeddings": 24, **SIZES}
VISION = {"image_size": 16, "patch_size": 8, **SIZES}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
SEQ2SEQ |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
T5 = {"vocab_size": 14, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 2, "num_heads": 2}
SQUARE = {"height": 16, "width": 16}
IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(tokens)})


def decoder_tokenizer():
    """It has no pad token, and would pad on the left."""
    tokens = ["<|endoftext|>", "Ġ", "x", "y", *WORDS]
    vocabulary = {word: i for i, word in enumerate(tokens)}
    return hf.GPT2Tokenizer(vocab=vocabulary, merges=[], padding_side="left")


def pixels(side=16):
    return hf.ViTImageProcessorPil(size={"height": side, "width": side})


RECIPES = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokenizer()),
    "roberta": lambda: (hf.RobertaModel(hf.RobertaConfig(**TEXT, **IDS)), tokenizer()),
    "convbert": lambda: (
        hf.ConvBertModel(hf.ConvBertConfig(**TEXT, embedding_size=16)),
        tokenizer(),
    ),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=14, n_embd=16, n_layer=2, n_head=2, n_positions=32, **IDS)
        ),
        decoder_tokenizer(),
    ),
    "half": lambda: (hf.LlamaModel(hf.LlamaConfig(**TEXT)).to(torch.bfloat16), tokenizer()),
    "t5": lambda: (hf.T5ForConditionalGeneration(hf.T5Config(**T5)), tokenizer()),
    "t5 encoder": lambda: (hf.T5EncoderModel(hf.T5Config(**T5)), tokenizer()),
    "bart": lambda: (hf.BartModel(hf.BartConfig(vocab_size=14, **SEQ2SEQ)), tokenizer()),
    "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(**VISION)), pixels()),
    "mae": lambda: (hf.ViTMAEModel(hf.ViTMAEConfig(**VISION)), pixels()),
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**VISION)), pixels()),
    "swin": lambda: (
        hf.SwinModel(
            hf.SwinConfig(
                image_size=16, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2
            )
        ),
        pixels(),
    ),
    "resnet": lambda: (
        hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1])),
        pixels(32),
    ),
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(text_config=TEXT | IDS, vision_config=VISION)),
        tokenizer(),
        pixels(),
    ),
    "siglip2": lambda: (
        hf.Siglip2Model(
            hf.Siglip2Config(
                text_config=TEXT | IDS, vision_config={"patch_size": 8, "num_patches": 25, **SIZES}
            )
        ),
        hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=25),
    ),
    "videomae": lambda: (
        hf.VideoMAEForVideoClassification(hf.VideoMAEConfig(num_frames=4, **VISION)),
        hf.VideoMAEImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE),
    ),
    "timesformer": lambda: (
        hf.TimesformerModel(hf.TimesformerConfig(num_frames=4, **VISION)),
        hf.VideoMAEImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE),
    ),
    "vjepa2": lambda: (
        hf.VJEPA2Model(
            hf.VJEPA2Config(
                frames_per_clip=4,
                crop_size=16,
                patch_size=8,
                hidden_size=24,
                num_hidden_layers=2,
                num_attention_heads=2,
                pred_hidden_size=24,
                pred_num_hidden_layers=1,
                pred_num_attention_heads=2,
            )
        ),
        hf.VJEPA2VideoProcessor(crop_size=16),
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                vocab_size=14,
                max_source_positions=50,
                decoder_start_token_id=1,
                begin_suppress_tokens=None,
                **SEQ2SEQ,
                **IDS,
            )
        ),
        hf.WhisperFeatureExtractor(chunk_length=1),
    ),
    "wav2vec2": lambda: (
        hf.Wav2Vec2Model(
            hf.Wav2Vec2Config(
                conv_dim=[8] * 7,
                num_conv_pos_embeddings=4,
                num_conv_pos_embedding_groups=2,
                **SIZES,
            )
        ),
        hf.Wav2Vec2FeatureExtractor(),
    ),
}


@torch.no_grad()
def perturbed(model):
    """As after training, no bias is zero and no scale is one."""
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def save(kind, folder):
    """Returns the model and its processors."""
    torch.manual_seed(0)
    parts = RECIPES[kind]()
    perturbed(parts[0])
    for part in parts:
        part.save_pretrained(folder)
    return parts


BLOCKS = ("encoder.layer", "encoder.layers", "encoder.stages", "layers", "block", "h")
NORMS = ("ln_f", "norm", "layernorm", "layer_norm", "final_layer_norm", "post_layernorm")


@torch.no_grad()
def hooked(module, arguments, blocks=BLOCKS, norms=NORMS, part=0):
    """The first block's input, each block's output and the last norm's, for one unbatched input.

    `blocks` and `norms` are paths, of which the first that the module has is taken. `part` is the
    place of the tokens in a block's tuple.
    """
    known = dict(getattr(module, "base_model", module).named_modules()) | dict(
        module.named_modules()
    )
    states, final = [], {}

    def first(output):
        return (output[part] if isinstance(output, tuple) else output).clone()

    stack = list(next(known[path] for path in blocks if path in known))
    hooks = [
        stack[0].register_forward_pre_hook(
            lambda _, args: None if states else states.append(first(args[part]))
        )
    ]
    for block in stack:
        hooks.append(block.register_forward_hook(lambda *call: states.append(first(call[2]))))
    for norm in [known[path] for path in norms if path in known][:1]:
        hooks.append(norm.register_forward_hook(lambda *call: final.update(final=first(call[2]))))
    module(arguments) if isinstance(arguments, torch.Tensor) else module(**arguments)
    for hook in hooks:
        hook.remove()
    if final and final["final"].ndim == 2:
        final["final"] = final["final"][:, None]
    return {f"layer{i}": state for i, state in enumerate(states)} | final
