"""Alignment of the two Tic-Tac-Toe models against width, training and the truth.

python -m prh_jax.main --config=convergence[:smoke|:paper] --workdir=runs/convergence
"""

from prh_jax.config import Analysis, ConvergenceConfig, Probe, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> ConvergenceConfig:
    # The published width is the largest. One optimiser serves all four.
    paper = ConvergenceConfig(widths=(32, 64, 128, 256), num_games=5000)
    paper.train.steps = 5000
    paper.train.batch_size = 256
    return {
        "default": ConvergenceConfig(),
        "smoke": ConvergenceConfig(
            model=TransformerModel(layers=1, heads=1),
            train=Train(steps=10, batch_size=16),
            analysis=Analysis(permutations=19),
            probe=Probe(num_folds=2),
            metrics=("cka",),
            readouts=("mean",),
            widths=(4, 8),
            num_seeds=2,
            num_checkpoints=2,
            num_games=128,
            moves=(3,),
            push_sizes=(1.0,),
            quick_compile=True,
        ),
        "paper": paper,
    }[variant]
