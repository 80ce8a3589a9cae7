"""Add a PEFT adapter to a loaded network."""

from typing import Any

from mmhandlers.checkpoint.strictness import loading, refuse_missing
from mmhandlers.errors import StartupError


def apply_adapter(network: Any, source: str) -> Any:
    """Add a PEFT adapter, unmerged: merging into 16-bit weights would round its effect."""
    from peft import PeftConfig, PeftModel  # slow to import

    with loading(f"the adapter in {source}"):
        config = PeftConfig.from_pretrained(source)
        if config.is_prompt_learning:
            raise StartupError(
                f"{source} is a prompt-tuning adapter; only adapters of weights, like LoRA, work."
            )
        config.inference_mode = True
        adapted = PeftModel(network, config)
        report = adapted.load_adapter(source, "default", torch_device="cpu")
    refuse_missing(source, report.missing_keys)
    if report.unexpected_keys:
        raise StartupError(
            f"The adapter in {source} does not fit its base model, which has no place for "
            f"{', '.join(sorted(report.unexpected_keys)[:5])}."
        )
    return adapted.get_base_model().eval()
