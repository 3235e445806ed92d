"""Every pair of some pretrained models, on a table of paired data.

python -m prh_jax.main --config=survey --config.table=captions.csv \
  --config.models=facebook/dinov2-small,sentence-transformers/all-MiniLM-L6-v2,mine.npz
"""

from prh_jax.config import Analysis, SurveyConfig

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> SurveyConfig:
    config = SurveyConfig(
        texts_per_sample=1,
        text_pooling="auto",
        image_pooling="auto",
        audio_pooling="auto",
        dtype="float32",
        untrained=True,
        twins=3,  # untrained copies of each model
        baselines=True,
        metrics=("mutual_knn",),
        preprocess=("none",),
        maps=("none",),
        analysis=Analysis(k=10, center=False, permutations=200, subsamples=20),
    )
    if variant == "smoke":  # three toy models, which need no download
        config.example = config.quick_compile = True
        config.analysis.permutations, config.analysis.subsamples = 39, 4
    elif variant == "paper":  # the checks that a reviewer will ask for
        config.metrics = ("mutual_knn", "unbiased_cka")
        config.preprocess = ("none", "platonic", "standardize", "whiten", "residualize")
        config.maps, config.analysis.permutations = ("ridge",), 1000
    elif variant != "default":
        raise KeyError(variant)
    return config
