"""Any two feature files.

python -m prh_jax.main --config=compare --config.a=vit.npz --config.b=gpt2.safetensors
"""

from prh_jax.config import Analysis, CompareConfig

VARIANTS = ("default",)


def get_config(variant: str = "default") -> CompareConfig:
    if variant != "default":
        raise KeyError(variant)
    return CompareConfig(
        metrics=("mutual_knn", "cycle_knn", "cka", "svcca"),
        preprocess="none",
        analysis=Analysis(k=10, center=False, svcca_dim=10, permutations=200, subsamples=20),
        maps=("none",),
        num_folds=5,  # of the probes and the maps
    )
