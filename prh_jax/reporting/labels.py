"""Shortens users' names of layers, files and targets, so that they fit in a figure."""

import os
import re
from collections.abc import Iterable

import matplotlib
from matplotlib import font_manager


def legible(names: Iterable[object], limit: int = 28) -> list[str]:
    """A distinct label for each name, of about `limit` characters at most, that the font can draw.

    "…" stands for what is left out. If that makes two labels alike, or leaves nothing of one, each
    label starts with its name's position.

    >>> legible([f"vision_tower.encoder.layers.{i}.self_attention.output" for i in (9, 10)])
    ['…layers.9…', '…layers.10…']
    >>> legible(["输入", "输出", "logits"])
    ['#0 …', '#1 …', '#2 logits']
    """
    texts, glyphs = list(map(str, names)), _glyphs()
    trimmed = _without_shared_ends([text for text in texts if len(text) > limit])
    labels = [_shortened(_drawable(trimmed.get(text, text), glyphs), limit) for text in texts]
    if len(set(labels)) < len(set(texts)) or "…" in labels:
        return [f"#{position} {label}" for position, label in enumerate(labels)]
    return labels


def _glyphs() -> set[int]:
    """The characters in the fonts that Matplotlib is set to use."""
    families = matplotlib.rcParams["font.family"]
    fonts = [font_manager.FontProperties(family=[family]) for family in families]
    paths = map(font_manager.findfont, fonts)
    return set().union(*(font_manager.get_font(path).get_charmap() for path in paths))


def _drawable(text: str, glyphs: set[int]) -> str:
    return re.sub("…+", "…", "".join(each if ord(each) in glyphs else "…" for each in text))


def _without_shared_ends(texts: list[str]) -> dict[str, str]:
    """Maps each text to itself without the prefix and suffix that all share, bar one word."""
    if len(set(texts)) < 2:
        return {}
    words = [re.findall(r"[^\W_]+|.", text, re.DOTALL) for text in texts]
    start = max(len(os.path.commonprefix(words)) - 2, 0)  # a word and its separator
    end = len(os.path.commonprefix([each[start:][::-1] for each in words]))
    return {
        text: "…" * bool(start) + "".join(each[start : len(each) - end]) + "…" * bool(end)
        for text, each in zip(texts, words, strict=True)
    }


def _shortened(text: str, limit: int) -> str:
    half = (limit - 1) // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"
