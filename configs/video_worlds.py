"""The slope of alignment against Δt, in generated worlds that differ in one thing at a time.

python -m prh_jax.main --config=video_worlds[:smoke|:paper] [--config.data.path=MNIST_IDX_FOLDER]
"""

from prh_jax.config import Analysis, ConvModel, Train, VideoWorldsConfig, WorldData

VARIANTS = ("smoke", "default", "paper")


def get_config(variant: str = "default") -> VideoWorldsConfig:
    config = VideoWorldsConfig(
        worlds=("plain", "crowded", "fast", "cluttered", "moving_camera", "coloured"),
        dts=(1, 4, 19),  # frames, of a clip's 20
        data=WorldData(frame_size=32, num_clips=10_000, held_out_fraction=0.1),
        frames_per_clip=4,  # two pairs, so that a batch holds negatives from the same clip
        same_clip_negatives=True,
        temperature=0.1,
        model=ConvModel(channels=(16, 32, 64), latent=128),
        train=Train(
            steps=10_000,  # at most: a model stops at its plateau
            batch_size=64,  # frames
            optimizer="muon",  # AdamW is still far from the plateau of Δt = 19 at 6,000 steps
            learning_rate=2e-3,
            muon_rate_ratio=2.0,
            # The rate is constant, so that no plateau is the schedule's doing.
            schedule="linear",
            final_rate_ratio=1.0,
            warmup_fraction=0.02,
            beta2=0.95,
            weight_decay=0.05,
            clip_norm=1.0,
            eval_every=250,
        ),
        equal_steps=1000,
        plateau=0.1,
        num_seeds=3,
        gallery_clips=100,
        metrics=("mutual_knn",),
        analysis=Analysis(k=10, permutations=200),
    )
    if variant == "smoke":  # checks the path, and finds nothing
        config.worlds, config.dts = ("plain", "cluttered"), (1, 4)
        config.data.num_clips, config.data.held_out_fraction = 80, 0.5
        config.model = ConvModel(channels=(4, 4), latent=8)
        config.train.steps, config.train.batch_size, config.equal_steps = 2, 16, 1
        config.num_seeds, config.gallery_clips = 2, 8
        config.analysis.permutations, config.quick_compile = 19, True
    elif variant == "paper":  # for an accelerator
        config.worlds, config.dts = (*config.worlds, "changing"), (1, 2, 4, 8, 12, 19)
        config.data.frame_size, config.data.num_clips = 64, 20_000
        config.model = ConvModel(channels=(32, 64, 128, 256), latent=256)
        config.train.steps, config.train.batch_size, config.train.learning_rate = 30_000, 256, 1e-3
        config.equal_steps, config.plateau, config.train.eval_every = 3000, 0.05, 500
        config.num_seeds = 5
    elif variant != "default":
        raise KeyError(variant)
    return config
