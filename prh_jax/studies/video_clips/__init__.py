"""Clips, from Moving MNIST, HMDB51 or any folder of videos."""
