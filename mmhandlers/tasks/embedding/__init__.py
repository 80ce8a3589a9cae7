"""vl-embedding: its task, options, recipes and scores."""

from mmhandlers.tasks.embedding.task import EmbeddingTask

__all__ = ["EmbeddingTask"]
