"""Tables to figures to `report.html`. Nothing here reads a model."""
