import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
def test_the_hugging_face_example_on_two_small_local_models(tmp_path, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    words = list("abcdefghij")
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    for seed, name in enumerate("xy"):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 24, "num_hidden_layers": 1 + seed, "intermediate_size": 8}
        transformers.BertModel(
            transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
        ).save_pretrained(name)
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(name)
    sentences = [" ".join(c) for size in (2, 3) for c in itertools.combinations(words, size)]
    Path("sentences.txt").write_text("\n".join(sentences) + "\n\n")

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "hugging_face.py"))
    result = example["main"]("sentences.txt", "x", "y")
    assert result.grid.shape == (2, 3) and result.p_value == 1 / 201
    # The first sentence was padded in its batch, and alone it is not.
    alone = example["hidden_states"]("x", sentences[:1])
    np.testing.assert_allclose(np.load("a.npy")[:1], alone, atol=1e-5)
