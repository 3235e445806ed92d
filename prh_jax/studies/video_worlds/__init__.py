"""The `video_worlds` study: what, in a world, decides how alignment changes with Δt."""
