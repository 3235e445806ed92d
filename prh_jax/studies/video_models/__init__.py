"""Video encoders and their objectives, which `video` and `video_worlds` both study."""
