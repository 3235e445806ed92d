"""Text and image transformers on Tic-Tac-Toe.

python -m prh_jax.main --config=tictactoe[:smoke|:paper] --workdir=runs/ttt
"""

from prh_jax.config import Analysis, Probe, TicTacToeConfig, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> TicTacToeConfig:
    default = TicTacToeConfig(text_steps_ratio=0.5263, analysis=Analysis(subsamples=10))
    default.train.steps = 3800  # and so 2,000 for text
    default.train.muon_rate_ratio = 0.6
    return {
        "default": default,
        "smoke": TicTacToeConfig(
            model=TransformerModel(width=16, heads=2),
            train=Train(steps=40, batch_size=16, eval_every=20, checkpoint_every=20),
            analysis=Analysis(permutations=19, subsamples=3),
            probe=Probe(num_folds=2),
            num_games=256,
            num_samples=16,
            quick_compile=True,
        ),
        "paper": TicTacToeConfig(
            model=TransformerModel(width=256, heads=1),
            train=Train(steps=10_000, batch_size=2048, learning_rate=3e-4, warmup_fraction=0.2),
            probe=Probe(folds=("plain", "grouped")),
            readouts=("mean", "last"),
            num_samples=2048,
        ),
    }[variant]
