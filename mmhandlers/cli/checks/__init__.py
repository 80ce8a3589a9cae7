"""What `mmhandlers doctor` looks at: one module for each part of a model folder."""
