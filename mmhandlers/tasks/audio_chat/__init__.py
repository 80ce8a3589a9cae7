"""audio-chat: an answer about a recording of any length, or its transcript."""

from mmhandlers.tasks.audio_chat.task import AudioTask

__all__ = ["AudioTask"]
