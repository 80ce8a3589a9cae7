"""One Inference Endpoints handler for multimodal models."""
