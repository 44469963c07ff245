"""Files to RGB pictures. Sizes are checked from headers, before anything is decoded."""

import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ascend_ray.gateway.media.sources import MAX_FRAMES

MAX_PIXELS = 64_000_000
MAX_VIDEO_SECONDS = 600
_SAMPLED_FRAMES = 4, 32  # the fewest and the most that are taken from a file
_MOST_VIDEO_PIXELS = 1 << 35  # over all frames of a file, since all must be decoded
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}  # a playlist could name URLs


class Video(NamedTuple):
    times: list[float]
    frames: Iterator[Image.Image]  # decoded one at a time


def read_image(given: Any) -> Image.Image:
    """Upright, and with white behind whatever is transparent."""
    image = given
    if isinstance(given, bytes):
        try:
            image = Image.open(io.BytesIO(given), formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError("it is not a JPEG, PNG, WebP, GIF or BMP file") from None
    elif not isinstance(given, Image.Image):
        image = Image.fromarray(np.asarray(given))
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and may have {MAX_PIXELS:,} at most")
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def read_video(given: Any, fps: float) -> Video:
    """A file is sampled at about `fps`, and single frames are taken to be so far apart, unless they say otherwise."""
    if isinstance(given, bytes):
        return _sample_file(given, fps)
    frames, facts = given if isinstance(given, tuple) else (given, {})
    if not 0 < len(frames) <= MAX_FRAMES:
        raise ValueError(f"it has {len(frames)} frames, and may have 1 to {MAX_FRAMES}")
    numbers = facts.get("frames_indices", range(len(frames)))
    if len(numbers) != len(frames):
        raise ValueError("its frames_indices do not match its frames")
    return Video([number / (facts.get("fps") or fps) for number in numbers], map(read_image, frames))


def _sample_file(data: bytes, fps: float) -> Video:
    try:
        import av
    except ModuleNotFoundError:
        raise ValueError('video files need pip install ".[video]"; or send single frames') from None

    def open_file() -> Any:
        return av.open(io.BytesIO(data), "r", options=_CONTAINERS)

    with open_file() as file:
        if not file.streams.video:
            raise ValueError("it has no video stream")
        stream = file.streams.video[0]
        area, rate = stream.width * stream.height, float(stream.average_rate or stream.guessed_rate or 24)
        count = sum(packet.size > 0 for packet in file.demux(stream))
    if not count or count / rate > MAX_VIDEO_SECONDS or area > MAX_PIXELS or count * area > _MOST_VIDEO_PIXELS:
        raise ValueError(f"a video may have 1 frame to {MAX_VIDEO_SECONDS} s, and {_MOST_VIDEO_PIXELS:,} pixels in all")
    fewest, most = _SAMPLED_FRAMES
    wanted = np.linspace(0, count - 1, min(max(math.floor(count / rate * fps), fewest), most, count)).round().tolist()

    def frames() -> Iterator[Image.Image]:
        with open_file() as file:
            file.streams.video[0].codec_context.options = {"max_pixels": str(max(2 * area, 1 << 16))}
            for number, frame in enumerate(file.decode(video=0)):
                if number in wanted:
                    yield frame.to_image().rotate(frame.rotation, expand=True)

    return Video([number / rate for number in wanted], frames())
