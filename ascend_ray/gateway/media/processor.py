"""Resizes and cuts media as the checkpoint says, and writes out the tokens that stand for them."""

import hashlib
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ascend_ray.checkpoint.model_config import read_json_object
from ascend_ray.errors import RequestError, UserError
from ascend_ray.gateway.media import audio
from ascend_ray.gateway.media.decoding import Video
from ascend_ray.gateway.media.sources import Kind
from ascend_ray.gateway.text.tokenizer import Tokenizer
from ascend_ray.protocol.requests import MAX_ITEM_TOKENS, Media

MAX_AUDIO_SECONDS = 300
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
# transformers' defaults
_TOKENS = {"image": 151655, "video": 151656, "audio": 151646, "vision_start": 151652, "vision_end": 151653}


class Resizing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of mm_processor_kwargs."""

    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    fps: Annotated[float, msgspec.Meta(ge=0.01, le=120)] = 2.0

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is above max_pixels")


class Item(NamedTuple):
    kind: Kind
    media: Media
    tokens: int  # in each run
    labels: list[str]  # Qwen3-VL's video has a run for each frame, after its time as text


class MediaProcessor:
    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
        from transformers import Qwen2VLImageProcessorPil

        self._config, self._tokenizer, vision = config, tokenizer, config["vision_config"]
        self._labels_frames = config["architectures"][0].startswith("Qwen3")
        self._ticks_per_second = config.get("position_id_per_seconds", 25 if "audio_config" in config else None)
        if config["architectures"][0].startswith("Qwen2_5_VL"):
            self._ticks_per_second = vision.get("tokens_per_second", 4)
        self.kinds: tuple[Kind, ...] = ("image", "video", "audio") if "audio_config" in config else ("image", "video")
        self._ids = {
            kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index", _TOKENS[kind]))
            for kind in self.kinds
        }
        self._shape = {
            "patch_size": vision.get("patch_size", 16 if self._labels_frames else 14),
            "temporal_patch_size": vision.get("temporal_patch_size", 2),
            "merge_size": vision.get("spatial_merge_size", 2),
        }
        for_images = _settings(folder, "image_processor", "preprocessor_config.json")
        if not for_images:
            raise UserError(f"{folder} has no preprocessor_config.json; copy it from the model that this one came from")
        for_videos = _settings(folder, "video_processor", "video_preprocessor_config.json") or for_images
        self._images, self._videos = (Qwen2VLImageProcessorPil(**self._shape | own) for own in (for_images, for_videos))
        for own in (self._images, self._videos):
            if odd := [key for key, value in self._shape.items() if getattr(own, key) != value]:
                raise UserError(f"{folder}: the preprocessor's {odd[0]} is not that of config.json")

    def image(self, image: Image.Image, resizing: Resizing, room: int) -> Item:
        size = self._fit(image, self._images, resizing, 1, 1, room)
        return self._pictures("image", self._images, [self._patches(self._images, image, size)], size, [0.0])

    def video(self, video: Video, resizing: Resizing, room: int) -> Item:
        together = self._shape["temporal_patch_size"]
        runs, frames = -(-len(video.times) // together), video.frames
        if (first := next(frames, None)) is None:
            raise ValueError("it has no frame that can be decoded")
        size = self._fit(first, self._videos, resizing, runs * together if self._labels_frames else 1, runs, room)
        patches = [self._patches(self._videos, frame, size) for frame in chain([first], frames)]
        return self._pictures("video", self._videos, patches, size, video.times[: len(patches)])

    def sound(self, samples: audio.Floats, room: int) -> Item:
        bins, frames = self._config["audio_config"].get("num_mel_bins", 128), -(-len(samples) // audio.HOP)
        if not (tokens := (frames + 1) // 4) or len(samples) > MAX_AUDIO_SECONDS * audio.RATE:
            raise ValueError(f"a sound must last from 0.03 to {MAX_AUDIO_SECONDS} s")
        _require_room(tokens, room)
        mel = audio.log_mel(np.pad(samples, (0, audio.RATE)), bins)[:, :frames]
        return Item("audio", _media(mel, mel.shape, np.tile(np.arange(tokens), (3, 1)), []), tokens, [])

    def expand(self, token_ids: list[int], items: list[Item], salt: str) -> tuple[list[int], list[Media]]:
        """Each placeholder stands for the next item of its kind."""
        queues = {token: [item for item in items if item.kind == kind] for kind, token in self._ids.items()}
        for kind, token in self._ids.items():
            if (found := token_ids.count(token)) != len(queues[token]):
                name = self._tokenizer.token_label(token)
                problem = f"the prompt has {found} {name} for {len(queues[token])} {kind} items"
                raise RequestError(f"{problem}; each needs one, and the text may have none of its own", "messages")
        opening, closing = (
            self._config.get(f"{name}_token_id", _TOKENS[name]) for name in ("vision_start", "vision_end")
        )
        expanded: list[int] = []
        media, is_replaced = [], False
        for token in token_ids:
            if token not in queues:
                expanded += [] if is_replaced and token == closing else [token]
                is_replaced = False
                continue
            item, starts = queues[token].pop(0), []
            if is_replaced := bool(item.labels) and expanded[-1:] == [opening]:
                expanded.pop()
            for label in item.labels or [""]:
                expanded += [*self._tokenizer.encode(label, add_special_tokens=False), opening] if label else []
                starts.append(len(expanded))
                expanded += [token] * item.tokens + [closing] * bool(label)
            key = hashlib.sha256(item.media.key + salt.encode()).digest()
            media.append(msgspec.structs.replace(item.media, key=key, starts=starts))
        return expanded, media

    def _fit(
        self, image: Image.Image, own: Any, resizing: Resizing, sharers: int, runs: int, room: int
    ) -> tuple[int, int]:
        """The height and width to resize to. The checkpoint's budget of pixels is for `sharers` frames together."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        unit, most = own.patch_size * own.merge_size, resizing.max_pixels or own.size["longest_edge"] / sharers
        if runs > 1 and not resizing.max_pixels:  # a video shrinks to fit, and leaves some room for the reply
            most = min(most, max(1, min(room * 3 // 4, MAX_ITEM_TOKENS) // runs) * unit**2)
        least = min(most, resizing.min_pixels or own.size["shortest_edge"] / sharers)
        height, width = smart_resize(image.height, image.width, unit, least, most)
        _require_room(runs * (height // unit) * (width // unit), room)
        return max(unit, height), max(unit, width)

    def _patches(self, own: Any, image: Image.Image, size: tuple[int, int]) -> NDArray[np.uint8]:
        """[patches, colours, pixels]. They travel as bytes, and the rank normalises them."""
        resized = image.resize(size[::-1], own.resample)
        cut = own(resized, do_resize=False, do_rescale=False, do_normalize=False, temporal_patch_size=1)
        return np.asarray(cut["pixel_values"]).astype(np.uint8).reshape(-1, 3, own.patch_size**2)

    def _pictures(
        self, kind: Kind, own: Any, frames: list[NDArray[np.uint8]], size: tuple[int, int], times: list[float]
    ) -> Item:
        together, (height, width) = own.temporal_patch_size, (each // own.patch_size for each in size)
        gap = (times[-1] - times[0]) / max(1, len(times) - 1)
        frames, times = (each + each[-1:] * (-len(each) % together) for each in (frames, times))
        count = len(frames) // together
        data = np.stack(frames).reshape(count, together, -1, 3, own.patch_size**2).transpose(0, 2, 3, 1, 4)
        labels, ticks = [], np.arange(count)
        if kind == "video" and self._labels_frames:
            spans = zip(times[::together], times[together - 1 :: together], strict=True)
            labels, ticks = [f"<{(first + last) / 2:.1f} seconds>" for first, last in spans], ticks[:1]
        elif self._ticks_per_second:
            ticks = (ticks * np.float32(together * gap * self._ticks_per_second)).astype(np.int32)
        axes = np.meshgrid(ticks, *(np.arange(each // own.merge_size) for each in (height, width)), indexing="ij")
        scale = own.rescale_factor if own.do_rescale else 1.0
        means, spreads = (own.image_mean, own.image_std) if own.do_normalize else ([0] * 3, [1] * 3)
        levels = [(scale / spread, -mean / spread) for mean, spread in zip(means, spreads, strict=True)]
        return Item(kind, _media(data, (count, height, width), np.stack(axes), levels), axes[0].size, labels)


def _settings(folder: Path, key: str, name: str) -> dict[str, Any]:
    nested = read_json_object(path).get(key) if (path := folder / "processor_config.json").exists() else None
    given = nested or (read_json_object(folder / name) if (folder / name).exists() else {})
    return {key: value for key, value in given.items() if value is not None}


class NoRoomError(ValueError):
    """An item does not fit what is left of the context."""


def _require_room(tokens: int, room: int) -> None:
    if tokens > min(room, MAX_ITEM_TOKENS):
        advice = "send less, or lower max_pixels"
        if room < MAX_ITEM_TOKENS:
            raise NoRoomError(f"it would take {tokens} tokens, and {room} are left; {advice}")
        raise ValueError(f"it would take {tokens} tokens, and an item may take {MAX_ITEM_TOKENS}; {advice}")


def _media(data: Any, grid: tuple[int, ...], offsets: Any, levels: list[tuple[float, float]]) -> Media:
    media = Media(b"", data.tobytes(), tuple(grid), offsets.astype(np.int32).tobytes(), levels)
    media.key = hashlib.sha256(msgspec.msgpack.encode(media)).digest()
    return media
