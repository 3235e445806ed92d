"""Games, clips and feature files."""
