"""Labels, groups and blocks for the rows of features. `row_labels` is the entry point."""
