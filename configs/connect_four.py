"""Text and image transformers on Connect Four, a world too large to list.

python -m prh_jax.main --config=connect_four[:smoke|:paper] --workdir=runs/connect_four
"""

from prh_jax.config import Analysis, GameData, GamesConfig, Probe, Train, TransformerModel

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> GamesConfig:
    config = GamesConfig(
        world="connect_four",
        encodings=("text", "image"),
        data=GameData(train_fraction=0.8, train_games=50_000),
        model=TransformerModel(width=48, layers=2, heads=2),
        train=Train(
            steps=3000,
            batch_size=8,  # an image is 295 tokens, so a few games already make a large batch
            optimizer="muon",
            learning_rate=1e-2,
            muon_rate_ratio=0.5,
            schedule="linear",
            final_rate_ratio=0.0,
            warmup_fraction=0.04,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=600,
        ),
        text_steps=2000,
        text_muon_rate_ratio=0.5,
        num_seeds=1,
        num_games=1000,
        num_samples=32,
        readouts=("mean",),
        probe=Probe(num_folds=3, folds=("plain",), c=1.0),
        metrics=("mutual_knn", "cka"),
        analysis=Analysis(k=10, permutations=200, subsamples=10),
    )
    if variant in ("smoke", "paper"):  # AdamW, alike for both encodings
        config.train.optimizer, config.train.muon_rate_ratio = "adamw", 2.0
        config.train.schedule, config.train.final_rate_ratio = "cosine", 0.1
        config.text_steps_ratio, config.text_muon_rate_ratio = 1.0, 2.0
    if variant == "smoke":  # checks the path, and finds nothing
        config.data = GameData(train_fraction=0.5, train_games=1000)
        config.model = TransformerModel(width=8, layers=1, heads=1)
        config.train.steps, config.train.learning_rate, config.train.eval_every = 20, 3e-3, 10
        config.num_games, config.num_samples, config.probe.num_folds = 128, 8, 2
        config.analysis.permutations, config.analysis.subsamples = 19, 3
        config.quick_compile = True
    elif variant == "paper":  # for an accelerator
        config.data.train_games = 2_000_000
        config.model = TransformerModel(width=256, layers=4, heads=4)
        config.train.steps, config.train.batch_size, config.train.learning_rate = 20_000, 256, 1e-3
        config.train.eval_every, config.num_games, config.num_samples = 500, 5000, 1024
        config.readouts, config.probe = ("mean", "last"), Probe(5, folds=("plain", "grouped"))
        config.metrics, config.analysis.subsamples = ("mutual_knn", "cycle_knn", "cka"), 20
    elif variant != "default":
        raise KeyError(variant)
    return config
