"""Find a model's files, choose its device and dtype, and load it strictly."""
