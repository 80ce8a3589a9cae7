"""How the engine runs a transformers network, whatever its family."""
