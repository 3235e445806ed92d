"""Tables of text: the one parser, and a survey's table of samples."""
