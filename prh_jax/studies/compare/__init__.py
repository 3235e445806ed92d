"""The comparison of any two feature files."""
