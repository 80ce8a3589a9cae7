"""A tiny Whisper. It writes random bytes, so its context is short."""

import torch
import transformers as tf
from tokenizers import pre_tokenizers

LANGUAGES = ["<|en|>", "<|zh|>", "<|de|>"]
MARKS = ["<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>", "<|startoflm|>"]
MARKS += ["<|startofprev|>", "<|nocaptions|>", "<|notimestamps|>"]
TIMES = 1501


def whisper(out):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tf.WhisperTokenizer(vocab={letter: at for at, letter in enumerate(letters)}, merges=[])
    tokenizer.add_tokens(MARKS, special_tokens=True)
    ids = tokenizer.get_vocab()
    frame = dict.fromkeys(["eos_token_id", "pad_token_id", "bos_token_id"], ids["<|endoftext|>"])
    frame["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    config = tf.WhisperConfig(
        vocab_size=len(ids) + TIMES, d_model=32, encoder_layers=1, decoder_layers=2, max_target_positions=40,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=64, decoder_ffn_dim=64,
        init_std=0.3, begin_suppress_tokens=None, **frame,
    )  # fmt: skip
    torch.manual_seed(0)
    model = tf.WhisperForConditionalGeneration(config)
    with torch.no_grad():  # or the many times together would always outweigh the text
        model.proj_out.weight[len(ids) :] *= 0.3
        model.proj_out.weight[: len(letters)] *= 2
    model.generation_config = tf.GenerationConfig(
        max_length=40, is_multilingual=True, alignment_heads=[[1, 0], [1, 1]], max_initial_timestamp_index=50,
        lang_to_id={name: ids[name] for name in LANGUAGES},
        task_to_id={name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"], prev_sot_token_id=ids["<|startofprev|>"],
        suppress_tokens=[1, 2, *(ids[name] for name in MARKS[:-1])],
        begin_suppress_tokens=[ids["Ġ"], ids["<|endoftext|>"]], **frame,
    )  # fmt: skip
    model.save_pretrained(out)
    tf.WhisperProcessor(tf.WhisperFeatureExtractor(), tokenizer).save_pretrained(out)
