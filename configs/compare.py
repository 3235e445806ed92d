"""Any two feature files.

python -m prh_jax.main --config=compare --config.a=vit.npz --config.b=gpt2.safetensors
"""

from prh_jax.config import CompareConfig

VARIANTS = ("default",)


def get_config(variant: str = "default") -> CompareConfig:
    return {"default": CompareConfig()}[variant]
