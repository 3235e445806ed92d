"""Any two feature files.

python -m prh_jax.main --config=compare[:smoke] --config.a=vit.npz --config.b=gpt2.safetensors
"""

from prh_jax.config import Analysis, CompareConfig

VARIANTS = ("smoke", "default")


def get_config(variant: str = "default") -> CompareConfig:
    config = CompareConfig(
        metrics=("mutual_knn", "cycle_knn", "cka", "svcca"),
        preprocess="none",
        analysis=Analysis(k=10, center=False, svcca_dim=10, permutations=200, subsamples=20),
        maps=("none",),
        num_folds=5,  # of the probes and the maps
    )
    if variant == "smoke":  # checks that the files can be read and scored
        config.metrics, config.analysis.permutations = ("mutual_knn",), 19
        config.quick_compile = True
    elif variant != "default":
        raise KeyError(variant)
    return config
