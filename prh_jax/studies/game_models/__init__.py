"""Transformers trained on games, which `games`, `convergence` and `encodings` all study."""
