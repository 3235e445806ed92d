"""Text and image transformers on Tic-Tac-Toe.

python -m prh_jax.main --config=tictactoe[:smoke|:paper] --workdir=runs/ttt
"""

from prh_jax.config import Analysis, GameData, Probe, TicTacToeConfig, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> TicTacToeConfig:
    config = TicTacToeConfig(
        world="tictactoe",
        encodings=("text", "image"),
        data=GameData(train_fraction=0.1, with_result=False),
        model=TransformerModel(width=64, layers=2, heads=4),
        train=Train(
            steps=15_000,
            batch_size=32,
            optimizer="muon",
            learning_rate=6e-3,
            muon_rate_ratio=0.6,
            schedule="linear",
            final_rate_ratio=0.0,
            warmup_fraction=0.04,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=500,
        ),
        # Text is learnt sooner than a picture, and bears a higher rate.
        text_steps=2000,
        text_muon_rate_ratio=2.0,
        num_seeds=1,
        num_games=5000,
        num_samples=512,
        move=6,
        readouts=("mean",),
        probe=Probe(num_folds=5, folds=("plain",), c=1.0),
        metrics=("mutual_knn", "cycle_knn", "cka", "svcca"),
        analysis=Analysis(k=10, permutations=200, subsamples=10),
    )
    if variant in ("smoke", "paper"):  # the published optimiser, alike for both encodings
        config.train.optimizer, config.train.muon_rate_ratio = "adamw", 2.0
        config.train.schedule, config.train.final_rate_ratio = "cosine", 0.1
        config.text_steps_ratio = 1.0
    if variant == "smoke":  # checks the path, and finds nothing
        config.model.width, config.model.heads = 16, 2
        config.train.steps, config.train.batch_size, config.train.learning_rate = 40, 16, 3e-3
        config.train.eval_every = config.train.checkpoint_every = 20
        config.num_games, config.num_samples, config.probe.num_folds = 256, 16, 2
        config.analysis.permutations, config.analysis.subsamples = 19, 3
        config.quick_compile = True
    elif variant == "paper":  # the published sizes, for an accelerator
        config.model.width, config.model.heads = 256, 1
        config.train.steps, config.train.batch_size, config.train.learning_rate = 10_000, 2048, 3e-4
        config.train.warmup_fraction, config.train.eval_every = 0.2, 500
        config.readouts, config.probe.folds = ("mean", "last"), ("plain", "grouped")
        config.num_samples, config.analysis.subsamples = 2048, 20
    elif variant != "default":
        raise KeyError(variant)
    return config
