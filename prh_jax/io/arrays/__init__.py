"""Files of arrays. Each format has a module, which `feature_formats` lists by its suffix."""
