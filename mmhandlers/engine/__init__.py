"""Run prompts on a model: batching, decoding, stopping, caches and recovery."""
