"""Where, on a ladder of encodings of one game, networks converge and where that is lost.

python -m prh_jax.main --config=encodings[:smoke|:paper] --workdir=runs/encodings
"""

from prh_jax.config import Analysis, EncodingsConfig, GameData, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> EncodingsConfig:
    # One network and one optimiser serve every rung, so that only the encoding varies.
    config = EncodingsConfig(
        world="tictactoe",
        ladder=("ciphered", "chained", "row_column", "text", "board_scan", "image"),
        pair=("text", "image"),
        data=GameData(train_fraction=0.5),
        model=TransformerModel(width=64, layers=2, heads=4),
        train=Train(
            steps=4000,  # at most: a model stops when it reaches `target_excess`
            batch_size=32,
            optimizer="muon",
            learning_rate=6e-3,
            muon_rate_ratio=1.0,
            schedule="linear",
            final_rate_ratio=0.0,
            warmup_fraction=0.04,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=500,
        ),
        target_excess=0.2,
        move=6,
        num_seeds=3,
        num_games=2000,
        gallery_sizes=(250, 500, 1000, 2000, 4000),
        num_checkpoints=6,
        metrics=("mutual_knn", "cka"),
        analysis=Analysis(k=10, permutations=200),
    )
    if variant == "smoke":  # checks the path, and finds nothing
        config.ladder, config.pair = ("ciphered",), ()
        config.model = TransformerModel(width=8, layers=1, heads=1)
        config.train = Train(steps=2, batch_size=16, optimizer="adamw", learning_rate=3e-3)
        config.num_seeds, config.num_games, config.num_checkpoints = 2, 128, 2
        config.gallery_sizes = (32, 64)
        config.metrics, config.analysis.permutations = ("mutual_knn",), 19
        config.quick_compile = True
    elif variant == "paper":  # for an accelerator
        config.model = TransformerModel(width=256, layers=4, heads=4)
        config.train.steps, config.train.batch_size, config.train.learning_rate = 20_000, 256, 3e-3
        config.target_excess, config.num_seeds = 0.05, 8
    elif variant != "default":
        raise KeyError(variant)
    return config
