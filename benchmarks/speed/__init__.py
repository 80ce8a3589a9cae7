"""mmhandlers against the plain transformers recipe and vLLM: python -m benchmarks.speed --help"""
