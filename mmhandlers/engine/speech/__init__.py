"""The runners and answers of a model whose decoder attends to a window of sound."""
