"""Text tables: the parser of delimited text, and a survey's table of samples."""
