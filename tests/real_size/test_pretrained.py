"""`extract` on small pretrained models, which are loaded by name."""

import contextlib
import doctest
import inspect
import io
import re
import runpy

import jax
import numpy as np
import programs
import pytest

transformers = pytest.importorskip("transformers")

from benchmarks.extraction import plain_loop  # noqa: E402
from prh_jax import extract, extraction, metrics  # noqa: E402
from prh_jax.errors import UserError  # noqa: E402
from prh_jax.io.tables.sample_table import read_samples  # noqa: E402

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
DINOV2 = "facebook/dinov2-small"


def reach(name):
    """Skips only for want of the model or of timm. Any other refusal is a failure."""
    try:
        return extraction.inspect_model(name)
    except UserError as error:
        if re.search("Hugging Face Hub|needs timm", str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture
def inputs(real_data):
    photos = read_samples(real_data / "flickr8k" / "captions.csv").columns
    speech = read_samples(real_data / "speech" / "transcripts.csv").columns
    captions = [texts[0] for texts in photos["caption"].values]
    return {"text": captions, "image": photos["image"].values, "audio": speech["audio"].values}


def assert_close(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4 * np.abs(values).max())


def hidden_states(found, ends_with_final):
    """transformers lists GPT-2's normed state in place of its last block's, but not DINOv2's."""
    layers = dict(found)
    final = layers.pop("final", None)
    return layers | {list(layers)[-1]: final} if ends_with_final else layers


@pytest.mark.simulation
def test_the_scores_of_platonic_rep_on_flickr8k(inputs):
    """Best-pair mutual kNN by platonic-rep's own functions, without and with its clamping."""
    expected = {
        MINILM: [(0.1677, (12, 6)), (0.1646, (12, 6))],
        GPT2: [(0.0721, (12, 0)), (0.1020, (12, 1))],
    }
    for name in (DINOV2, *expected):
        reach(name)
    image = hidden_states(extract(DINOV2, inputs["image"]), False)
    assert not np.ptp(image.pop("layer0"), axis=0).any()
    for name, scores in expected.items():
        pair = image, hidden_states(extract(name, inputs["text"], pooling="mean"), name == GPT2)
        clamped = [metrics.preprocess(side, "platonic") for side in pair]
        for sides, (score, layers) in zip((pair, clamped), scores, strict=True):
            grid = np.asarray(metrics.layer_grid(*sides, metric="mutual_knn", k=10))
            row, column = np.unravel_index(grid.argmax(), grid.shape)
            assert (row + 1, column) == layers
            assert grid.max() == pytest.approx(score, abs=0.005)


@pytest.mark.parametrize(
    "name", [GPT2, "google-t5/t5-small", "microsoft/resnet-50", "openai/whisper-tiny"]
)
def test_it_agrees_with_a_plain_loop(inputs, name):
    info = reach(name)
    (modality,) = info.modalities
    few = inputs[modality][: 40 if modality == "text" else 3]
    found = extract(name, few, pooling="mean")
    assert {layer: x.shape[1] for layer, x in found.items()} == info.layers[modality]
    assert_close(hidden_states(found, "final" in found), plain_loop(name, few, modality))
    twin = extract(name, few[:2], pooling="mean", untrained=True)
    assert all(not np.allclose(twin[layer], found[layer][:2]) for layer in found)


@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "timm/resnet18.a1_in1k"])
def test_the_other_inputs_do_not_matter(inputs, name):
    few = inputs[reach(name).modalities[0]][:3]
    together = extract(name, few)
    assert_close(extract(name, few[:1]), {layer: x[:1] for layer, x in together.items()})


def test_a_decoder_does_not_count_tokens_by_default(inputs):
    assert re.fullmatch("[0-9a-f]{40}", reach(GPT2).revision)
    texts = inputs["text"][:60]
    lengths = [
        len(ids) for ids in transformers.AutoTokenizer.from_pretrained(GPT2)(texts).input_ids
    ]
    counted = 1 / np.array(lengths)[:, None]
    default, plain = (extract(GPT2, texts, pooling=x)["layer3"] for x in (None, "mean"))
    assert metrics.cka(default, counted) < 0.5 and metrics.cka(plain, counted) > 0.9


def test_the_docstring_and_the_manual_show_real_output(real_data, monkeypatch):
    for name in (MINILM, GPT2):
        reach(name)
    text = inspect.getdoc(extract).replace("# doctest: +SKIP", "")
    known = {"extract": extract, "jax": jax, "np": np}
    test = doctest.DocTestParser().get_doctest(text, known, "extract", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, 6)
    page = (programs.TESTS.parent / "docs" / "extract.md").read_text()
    examples = re.findall(r"```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert examples
    monkeypatch.chdir(real_data)
    namespace = {}
    for code, shown in examples:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        assert printed.getvalue() == shown


def test_the_trajectory_example_trains_and_is_then_followed(tmp_path, monkeypatch):
    reach("timm/resnet18.a1_in1k")
    example = programs.TESTS.parent / "examples" / "digits.py"
    assert len(example.read_text().splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    curve = programs.table(
        programs.run(str(example), tmp_path / "run", max_samples=150), "trajectory"
    )
    assert curve["step"].tolist() == [0, 3, 10, 30, 100, 300, 1000]
    assert (curve["low"] > curve["chance"]).all() and curve["score"].nunique() > 1
