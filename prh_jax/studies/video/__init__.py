"""The `video` study: how far encoders that were trained on different objectives agree."""
