"""Labels, groups and blocks for the rows of features, from a table or a file of arrays."""
