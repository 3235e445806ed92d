"""Opens files of arrays. To add a format, write a module here and list it in `formats.FORMATS`."""
