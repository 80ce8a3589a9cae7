"""Take an item's recordings through detection and hearing."""

from dataclasses import replace

import numpy as np

from mmhandlers.media.ahead import on_a_passing_thread
from mmhandlers.media.parts import Audio
from mmhandlers.network.voice_detector import VoiceDetector
from mmhandlers.processing.audio import AudioPrompts
from mmhandlers.processing.jobs import Transcribe
from mmhandlers.tasks.audio_chat.hearing import Hearing
from mmhandlers.tasks.audio_chat.options import AudioOptions, check_for_a_transcript
from mmhandlers.tasks.audio_chat.reply import transcript_reply
from mmhandlers.tasks.audio_chat.speech import blocks_of, find_speech
from mmhandlers.tasks.audio_chat.windows import Window, windows_of_everything, windows_of_speech
from mmhandlers.tasks.base import Rounds, sampling_from

MOST_TOKENS = 768  # for a window; 30 s of an Indian script take about 500
UNTIMED_WINDOW = 12.0  # seconds, where a window's edges are the only times that are known
SAME_SOUND = 0.99  # the correlation of two channels


class Transcriber:
    def __init__(self, model: AudioPrompts) -> None:
        self.model = model
        self.detector = on_a_passing_thread(VoiceDetector)

    def transcribe(self, recordings: list[Audio], options: AudioOptions) -> Rounds:
        check_for_a_transcript(options, self.model, sum(audio.channel == 1 for audio in recordings))
        sampling = replace(sampling_from(options, MOST_TOKENS, temperature=0), stop_loops=True)
        job = Transcribe(
            (),
            sampling,
            language=options.language,
            translate=options.translate,
            vocabulary=options.vocabulary,
        )
        warnings = self.model.check(job)
        copies = [audio for audio in recordings if audio.channel > 1 and _is_copy(audio, recordings)]
        recordings = [audio for audio in recordings if audio not in copies]
        hearings = [Hearing(self.model, job, self._windows(audio, options), options) for audio in recordings]
        heard = yield [each.hear(number) for each in hearings for number in range(len(each.windows))]
        reply = transcript_reply(recordings, heard, options, self.model)
        reply["warnings"] += warnings + [
            f"Channel {audio.channel} has the same sound as an earlier one, so it was left out."
            for audio in copies
        ]
        return reply

    def _windows(self, audio: Audio, options: AudioOptions) -> list[Window]:
        needs_times = options.timestamps or options.subtitles or options.is_separate
        longest = UNTIMED_WINDOW if needs_times and not self.model.times_words else self.model.window_seconds
        if options.vad is False:
            return list(windows_of_everything(audio, longest))
        return list(windows_of_speech(audio, on_a_passing_thread(find_speech, audio, self.detector), longest))


def _is_copy(audio: Audio, channels: list[Audio]) -> bool:
    """Tell whether an earlier channel has its sound, as in a mono recording that was saved as stereo."""
    for other in channels[: audio.channel - 1]:
        pairs = (
            np.stack(pair).astype(float) for pair in zip(blocks_of(audio), blocks_of(other), strict=True)
        )
        products = np.sum([np.einsum("at,bt->ab", pair, pair) for pair in pairs], axis=0)
        if abs(products[0, 1]) > SAME_SOUND * np.sqrt(products[0, 0] * products[1, 1]):
            return True
    return False
