"""What Hugging Face Inference Endpoints loads. Keep it beside requirements.txt and mmhandlers/."""

import sys
from pathlib import Path

# Not every host puts the model repo on the path.
sys.path.insert(0, str(Path(__file__).absolute().parent))

from mmhandlers import EndpointHandler

__all__ = ["EndpointHandler"]
