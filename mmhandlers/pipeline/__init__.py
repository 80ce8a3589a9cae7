"""The one way of a request: items, their media, jobs, prompts, results, replies."""
