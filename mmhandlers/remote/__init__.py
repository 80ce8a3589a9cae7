"""Generate on a vLLM or SGLang server, in place of a local model."""
