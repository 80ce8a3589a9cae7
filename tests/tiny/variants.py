"""Other published checkpoints of the architectures in builds.py."""

from pathlib import Path

from tests.tiny import layouts
from tests.tiny.builds import qwen2_vl, qwen3_parts
from tests.tiny.parts import QWEN_VISION_TOKENS, make_tokenizer, pixel_limits, randomise


def qwen2_vl_2b(out: Path) -> None:
    """Qwen2-VL with the flat config and the tied output layer of its smallest published size."""
    qwen2_vl(out)
    layouts.flat_config(out)
    layouts.tie_output_layer(out)
    layouts.qwen_tokenizer(out)


def qwen3_vl_reranker(out: Path) -> None:
    """Like the real one: its default template is plain chat, and a second one takes a pair."""
    tokenizer = make_tokenizer(QWEN_VISION_TOKENS, "<|im_end|>", padding_side="left")
    model, processor = qwen3_parts(tokenizer, None, pixel_limits(4096, 1310720))
    pair = "Judge whether the Document fits.{% for turn in messages %}<{{ turn.role | title }}>:{% endfor %}"
    processor.chat_template = {"default": processor.chat_template, "reranker": pair}
    randomise(model)
    model.save_pretrained(out)
    processor.save_pretrained(out)
    layouts.qwen3_search_files(out)
