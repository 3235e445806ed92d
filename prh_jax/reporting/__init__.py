"""Tables to figures to `report.html`: the parts that the studies' reports share."""
