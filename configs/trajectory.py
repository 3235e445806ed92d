"""One reference against the steps of a training run.

python -m prh_jax.main --config=trajectory --config.reference=teacher.npz \
  --config.checkpoints=steps/
"""

from prh_jax.config import Analysis, TrajectoryConfig

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> TrajectoryConfig:
    config = TrajectoryConfig(
        baselines=True,
        metrics=("mutual_knn",),
        analysis=Analysis(k=10, center=False, permutations=200, subsamples=20),
    )
    if variant == "smoke":  # a toy network, which needs no download
        config.example = config.quick_compile = True
        config.analysis.permutations, config.analysis.subsamples = 39, 4
    elif variant == "paper":
        config.metrics, config.analysis.permutations = ("mutual_knn", "unbiased_cka"), 1000
    elif variant != "default":
        raise KeyError(variant)
    return config
