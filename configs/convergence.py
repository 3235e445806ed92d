"""Alignment of the two Tic-Tac-Toe models against width, training and the truth.

python -m prh_jax.main --config=convergence[:smoke|:paper] --workdir=runs/convergence
"""

from prh_jax.config import Analysis, ConvergenceConfig, GameData, Probe, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> ConvergenceConfig:
    # One optimiser serves every width and both encodings, so that only the width varies.
    config = ConvergenceConfig(
        world="tictactoe",
        encodings=("text", "image"),
        data=GameData(train_fraction=0.1),
        model=TransformerModel(layers=2, heads=4),
        widths=(16, 32, 64),
        train=Train(
            steps=2000,
            batch_size=32,
            optimizer="muon",
            learning_rate=6e-3,
            muon_rate_ratio=2.0,
            schedule="linear",
            final_rate_ratio=0.0,
            warmup_fraction=0.04,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=300,
        ),
        num_seeds=3,
        num_checkpoints=5,
        num_games=2000,
        readouts=("mean", "last"),
        moves=(3, 4, 5, 6, 7),
        probe=Probe(num_folds=5, c=1.0),
        push_sizes=(0.25, 0.5, 1.0),
        metrics=("mutual_knn", "cka"),
        analysis=Analysis(k=10, permutations=200),
    )
    if variant == "smoke":  # checks the path, and finds nothing
        config.model, config.widths = TransformerModel(layers=1, heads=1), (4, 8)
        config.train = Train(steps=10, batch_size=16, optimizer="adamw", learning_rate=3e-3)
        config.num_seeds, config.num_checkpoints, config.num_games = 2, 2, 128
        config.readouts, config.moves, config.push_sizes = ("mean",), (3,), (1.0,)
        config.metrics, config.analysis.permutations, config.probe.num_folds = ("cka",), 19, 2
        config.quick_compile = True
    elif variant == "paper":  # for an accelerator; the published width is the largest
        config.widths, config.num_games = (32, 64, 128, 256), 5000
        config.train.steps, config.train.batch_size = 5000, 256
    elif variant != "default":
        raise KeyError(variant)
    return config
