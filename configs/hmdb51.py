"""A contrastive encoder against an autoencoder on HMDB51. Windows are in seconds.

python -m prh_jax.main --config=hmdb51[:smoke|:small|:paper] --config.data.path=hmdb51/ \
    --config.data.splits=splits/
"""

from prh_jax.config import Analysis, ConvModel, TemporalConfig, Train, VideoData

VARIANTS = ("smoke", "default", "small", "paper")


def get_config(variant: str = "default") -> TemporalConfig:
    config = TemporalConfig(
        reference="autoencoder",
        objective="contrastive",
        data=VideoData(source="hmdb51", split=1, held_out_fraction=0.2),
        dts=(0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0),  # seconds, as published
        frames_per_clip=4,  # two pairs, so that a batch holds negatives from the same clip
        same_clip_negatives=True,
        temperature=0.1,
        model=ConvModel(channels=(16, 32, 64, 128), latent=256),
        train=Train(
            steps=300,  # nine colour models must fit in ten minutes on two cores
            batch_size=64,  # frames
            optimizer="adamw",
            learning_rate=2e-3,
            schedule="cosine",
            warmup_fraction=0.04,
            final_rate_ratio=0.1,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=100,
            checkpoint_every=200,
        ),
        num_seeds=1,
        gallery_clips=100,
        gallery_frames=10,
        metrics=("mutual_knn", "cycle_knn", "cka", "svcca"),
        analysis=Analysis(k=10, permutations=200, subsamples=20),
    )
    if variant == "smoke":  # checks the path, and finds nothing
        config.dts = (0.25, 1.0)
        config.model = ConvModel(channels=(4, 8, 8), latent=32)
        config.train.steps, config.train.batch_size, config.train.learning_rate = 20, 16, 3e-3
        config.train.eval_every = config.train.checkpoint_every = 10
        config.gallery_clips, config.gallery_frames = 16, 8
        config.analysis.permutations, config.analysis.subsamples = 19, 3
        config.quick_compile = True
    elif variant == "small":  # the recipe of video_worlds, which two cores can train to a plateau
        config.data.frame_size, config.model = 32, ConvModel(channels=(16, 32, 64), latent=128)
        config.train.steps, config.plateau, config.plateau_every = 10_000, 0.1, 1000
        config.train.optimizer, config.train.warmup_fraction = "muon", 0.02
        config.train.schedule, config.train.final_rate_ratio = "linear", 1.0
        config.train.eval_every, config.train.checkpoint_every = 250, 1000
        config.num_seeds, config.gallery_clips, config.metrics = 3, 200, ("mutual_knn",)
    elif variant == "paper":  # for an accelerator
        config.model.channels = (32, 64, 128, 256)
        config.train.steps, config.train.batch_size, config.train.learning_rate = 3000, 256, 1e-3
        config.train.eval_every, config.train.checkpoint_every = 300, 1000
        config.gallery_frames = 20
        config.num_seeds = 3
    elif variant != "default":
        raise KeyError(variant)
    return config
