from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from mmhandlers.network.voice_detector import FRAME, RATE, VoiceDetector
from tests.media.recordings import voice

pytestmark = pytest.mark.skipif(not find_spec("silero_vad"), reason="silero-vad is absent")


@pytest.mark.filterwarnings("ignore")
def test_it_gives_what_sileros_own_program_gives():
    reference = torch.jit.load(Path(find_spec("silero_vad").origin).parent / "data/silero_vad.jit")
    samples = voice(0, 4).astype(np.float32)[:-100]
    expected = reference.audio_forward(torch.from_numpy(samples)[None], RATE)[0].numpy()
    found = np.concatenate(list(VoiceDetector().probabilities(np.split(samples, [40 * FRAME]))))
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5) and np.ptp(expected) > 0.01
