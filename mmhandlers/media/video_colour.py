"""A video frame's colours as a player shows them."""

import re

import av
from av.video.reformatter import Interpolation
from PIL import Image

from mmhandlers.media.colour_spaces import ColourSpace
from mmhandlers.media.pixels import Decoded, to_rgb
from mmhandlers.media.viewing import not_corrected

# FFmpeg's quick way to RGB is up to 3 levels dark, which HDR's steep curves would multiply.
EXACTLY = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
UNSTATED = 2
DOLBY_VISION_ONLY = rb"dvh[1e]\0{6}"  # how an MP4 lists a stream that holds no ordinary picture
DOLBY_VISION = "is in Dolby Vision alone, so its colours are wrong. Convert it to HDR10, HLG or SDR."


def frame_rgb(frame: av.VideoFrame, as_viewed: bool) -> Decoded:
    """Give a frame as opaque sRGB, with HDR tone-mapped."""
    has_alpha = any(component.is_alpha for component in frame.format.components)
    space = ColourSpace.from_codes(frame.color_primaries, frame.color_trc)
    rounding = EXACTLY if space.is_hdr and as_viewed else None
    image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", interpolation=rounding))
    if space.is_hdr and not as_viewed:  # whatever this frame shows: the first is often black
        return Decoded(to_rgb(image, None, False).image, (not_corrected("is HDR, and was read washed out"),))
    return to_rgb(image, None if space == ColourSpace() else space.to_srgb, as_viewed)


def beyond_correction(data: bytes, frame: av.VideoFrame) -> tuple[str, ...]:
    """Warn of colours that cannot be converted."""
    is_unstated = frame.color_trc == UNSTATED and frame.format.name == "yuv420p10le"
    return (DOLBY_VISION,) if is_unstated and re.search(DOLBY_VISION_ONLY, data) else ()
