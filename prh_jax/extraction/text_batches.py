"""Texts as batches of tokens, sorted by length and padded on the right."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from prh_jax.errors import require
from prh_jax.extraction.readers import Reader
from prh_jax.extraction.records import Batch

# Batches of texts longer than this have fewer rows, so that memory does not grow with length.
_TOKENS_A_ROW = 64
_TEXTS_AT_ONCE = 1024

# Each token's id and type. XLNet and Funnel give their class token a type of its own.
Tokens = tuple[tuple[int, int], ...]


def _model_limit(module: Any, tokenizer: Any) -> int:
    limits = [tokenizer.model_max_length]
    positions = getattr(getattr(module, "config", None), "max_position_embeddings", None)
    if isinstance(positions, int) and positions > 0:
        # RoBERTa and its kin number their positions from just after the padding token's id.
        table = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
        skipped = getattr(table, "padding_idx", None)
        limits.append(positions - (0 if skipped is None else skipped + 1))
    return int(min(limits))


@dataclasses.dataclass(frozen=True)
class Texts:
    """Prepares texts as the module was given them in training."""

    module: Any
    tokenizer: Any
    max_tokens: int

    @property
    def limit(self) -> int:
        return min(self.max_tokens, _model_limit(self.module, self.tokenizer))

    @property
    def _family(self) -> str:
        return getattr(getattr(self.module, "config", None), "model_type", "")

    @property
    def window(self) -> int | None:
        """The length to pad every text to, for a model trained so without a mask, or None."""
        is_unmasked = self._family.startswith("siglip") or (
            self._family == "fnet" and "attention_mask" not in self.tokenizer.model_input_names
        )
        return _model_limit(self.module, self.tokenizer) if is_unmasked else None

    def _encode(self, texts: list[str], limit: int) -> list[Tokens]:
        # SigLIP was trained on lower case, which the tokeniser saved with SigLIP 2 does not make.
        if self._family.startswith("siglip"):
            texts = [text.lower() for text in texts]
        encoded = self.tokenizer(texts, truncation=True, max_length=limit)
        types = encoded.get("token_type_ids") or [[0] * len(ids) for ids in encoded["input_ids"]]
        return [tuple(zip(*x, strict=True)) for x in zip(encoded["input_ids"], types, strict=True)]

    def tokenise(self, texts: Sequence[Any]) -> tuple[dict[Tokens, list], int]:
        """For each distinct sequence of tokens, the rows that have it; and how many texts were cut.

        Equal texts are run once. That saves time, and gives them exactly equal features.
        """
        for row, text in enumerate(texts):
            require(
                isinstance(text, str), f"Input {row} is {text!r:.40} and not a text; leave it out."
            )
        limit = self.limit
        require(
            limit > self.tokenizer.num_special_tokens_to_add(),
            f"A limit of {limit} tokens leaves room for no word; raise max_tokens.",
        )
        rows: dict[Tokens, list[int]] = {}
        cut = 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = [str(text) for text in texts[start : start + _TEXTS_AT_ONCE]]
            encoded = self._encode(chunk, limit + 1)
            for row, (text, tokens) in enumerate(zip(chunk, encoded, strict=True), start):
                require(tokens, f"Input {row}, {text!r:.40}, has no tokens; leave it out.")
                if len(tokens) > limit:
                    (tokens,) = self._encode([text], limit)
                    cut += 1
                rows.setdefault(tokens, []).append(row)
        return rows, cut

    def _padded(self, sequences: Sequence[Tokens], rows: list[list[int]], length: int) -> Batch:
        """A batch that is padded on the right, where padding shifts no real token's position."""
        length, pad = self.window or length, ((self.tokenizer.pad_token_id or 0, 0),)
        ids, types = torch.tensor([x + pad * (length - len(x)) for x in sequences]).unbind(dim=2)
        arguments = {"input_ids": ids.contiguous()}
        # Types that are all 0 are left out: GPT-2 would add the embedding of token 0 for each.
        if types.any():
            arguments["token_type_ids"] = types.contiguous()
        mask = torch.arange(length) < torch.tensor([len(x) for x in sequences])[:, None]
        if not self.window:
            arguments["attention_mask"] = mask.long()
        return Batch(rows, arguments, mask)

    def example(self) -> Batch:
        """A batch of one short made-up text, of two tokens or more, for the dry run."""
        limit = min(_model_limit(self.module, self.tokenizer), 32)
        (tokens,) = self._encode([" ".join("abcdefghij")], limit)
        # A tokeniser of another script may drop these letters.
        tokens += ((0, 0),) * (2 - len(tokens))
        return self._padded([tokens], [[0]], len(tokens))

    def _ignores_padding(self, read: Reader, tokens: Tokens, length: int) -> bool:
        """Whether padding leaves the features unchanged. In ConvBERT it leaks past the mask."""
        alone, padded = (self._padded([tokens], [[0]], n) for n in (len(tokens), length))
        expected, found = read(alone), read(padded)

        def is_near(other: dict[str, torch.Tensor], tolerance: float) -> bool:
            return all(
                x.shape == other[name].shape and (x - other[name]).norm() <= tolerance * x.norm()
                for name, x in found.items()
            )

        rounding = torch.finfo(next(self.module.parameters()).dtype).eps
        if rounding < 1e-6:
            return is_near(expected, 1e-5)
        # Sixteen bits round differently at each length, enough to hide a leak. At one length they
        # round alike, so other tokens in the padding must change nothing.
        ids = torch.where(padded.mask, padded.arguments["input_ids"], tokens[-1][0])
        refilled = padded._replace(arguments=padded.arguments | {"input_ids": ids})
        return is_near(expected, 8 * rounding) and is_near(read(refilled), 1e-5)

    def batches(self, rows: dict[Tokens, list], size: int, read: Reader) -> Iterator[Batch]:
        """Batches of similar lengths, longest first, so that a lack of memory shows at once."""
        ordered = sorted(rows, key=len, reverse=True)
        shortest, longest = len(ordered[-1]), len(ordered[0])
        may_pad = (
            size > 1
            and shortest < longest
            # Which tokens BigBird attends to depends on the padded length, but only in long texts.
            and not hasattr(self.module, "set_attention_type")
            and self._ignores_padding(read, ordered[-1], min(longest, shortest + 7))
        )
        start = 0
        while start < len(ordered):
            length = len(ordered[start])
            count = max(1, min(size, size * _TOKENS_A_ROW // (self.window or length)))
            least = 0.75 * length if may_pad else length
            chosen = [tokens for tokens in ordered[start : start + count] if len(tokens) >= least]
            batch = self._padded(chosen, [rows[tokens] for tokens in chosen], length)
            # SigLIP's text embedding is its last position, even where that is padding.
            yield batch._replace(mask=None) if self.window and read.pooling == "last" else batch
            start += len(chosen)
