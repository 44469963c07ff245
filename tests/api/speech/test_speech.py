"""Whisper on synthetic speech, against transformers."""

import functools
import io
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
import soxr

from tests.support.checkpoints import download
from tests.support.fuzzing import fuzz
from tests.support.server import Server

WHISPER = "openai/whisper-tiny"
SHORT = "The weather is very nice today."
LONG = """Every morning the old man walks down to the river. He takes a basket and a long stick with him.
The children of the village often follow him. They want to see how many fish he will catch. Some days he comes home
with nothing at all. But he never seems to be unhappy about it. In the evening he sits by the fire and tells stories.
Most of them are about the sea. Nobody knows whether they are true. When winter comes, the river turns to ice.
Then he stays at home and waits for the spring."""
needs_a_voice = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
pytestmark = needs_a_voice


@functools.cache
def speech(text, voice="en-us"):
    wav = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True
    ).stdout
    return soxr.resample(*soundfile.read(io.BytesIO(wav), dtype="float32"), 16000)


def as_file(samples, kind="wav", rate=16000, channels=1):
    file, samples = io.BytesIO(), samples if rate == 16000 else soxr.resample(samples, 16000, rate)
    soundfile.write(file, np.tile(samples[:, None], channels), rate, "FLOAT" if kind == "wav" else None, format=kind)
    return f"speech.{kind}", file.getvalue()


def an_hour_and_more():
    soundfile.write(file := io.BytesIO(), np.zeros(3601), 1, format="wav")
    return "long.wav", file.getvalue()


@functools.cache
def reference():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    return WhisperProcessor.from_pretrained(download(WHISPER)), WhisperForConditionalGeneration.from_pretrained(
        download(WHISPER)
    )


def generate(samples, prompt=None, **options):
    processor, model = reference()
    long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **long).input_features
    return model.generate(features, prompt_ids=prompt and processor.get_prompt_ids(prompt, "pt"), **options)


def written(token_ids):
    return reference()[0].decode(token_ids, skip_special_tokens=True)


def assert_transcribes(server, model):
    reply = server.client.audio.transcriptions.create(model=model, file=as_file(speech(SHORT)))
    assert reply.text == written(generate(speech(SHORT), task="transcribe")[0]).strip()
    assert "today" in reply.text


@pytest.fixture(scope="module")
def whisper():
    with Server(download(WHISPER), "--served-model-name", "m") as server:
        yield server
        server.assert_no_page_is_held()
        assert "Traceback" not in server.log


def test_short_speech(whisper):
    assert_transcribes(whisper, "m")


def test_what_schemathesis_sends_gets_no_5xx(whisper):
    statuses = fuzz(whisper, ["/v1/audio/transcriptions", "/v1/audio/translations"], examples=8)
    assert len(statuses) == 2


def test_translation_with_a_prompt(whisper):
    samples, options = speech("Guten Morgen, wie geht es dir?", "de"), {"model": "m", "prompt": "A greeting."}
    text = whisper.client.audio.translations.create(
        file=as_file(samples), response_format="text", **options, extra_body={"language": "de"}
    )
    assert text.strip() == written(generate(samples, "A greeting.", task="translate", language="de")[0]).strip()


def test_each_file_format_at_once(whisper):
    def transcribe(file):
        return whisper.client.audio.transcriptions.create(model="m", file=file, language="en").text

    files = [
        as_file(speech(SHORT), *form)
        for form in [("wav", 96000, 2), ("mp3", 44100, 2), ("flac", 22050), ("ogg", 48000)]
    ]
    with ThreadPoolExecutor(4) as pool:
        for text, (_, data) in zip(pool.map(transcribe, files), files, strict=True):
            samples, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
            assert text == written(generate(soxr.resample(samples.mean(1), rate, 16000), language="en")[0]).strip()


def test_an_mp3_is_not_cut_short_in_silence(whisper):
    name, data = as_file(speech(SHORT), "mp3")
    with pytest.raises(openai.BadRequestError, match="longer than its header"):
        whisper.client.audio.transcriptions.create(model="m", file=(name, data * 3))


def test_long_speech_has_the_same_segments(whisper):
    samples = speech(LONG)
    create = functools.partial(
        whisper.client.audio.transcriptions.create, model="m", file=as_file(samples), language="en"
    )
    [expected] = generate(samples, language="en", return_timestamps=True, return_segments=True)["segments"]
    reply = create(response_format="verbose_json")
    assert reply.duration > 30 and reply.segments[-1].seek > 0
    assert [(each.text, each.start, each.end) for each in reply.segments] == [
        (
            written(each["tokens"]),
            *(pytest.approx(min(float(each[key]), reply.duration), abs=0.011) for key in ("start", "end")),
        )
        for each in expected
    ]


def test_a_stream(whisper):
    *deltas, done = whisper.client.audio.transcriptions.create(
        model="m", file=as_file(speech(SHORT)), language="en", stream=True
    )
    assert "".join(each.delta for each in deltas) == done.text
    assert "today" in done.text


@pytest.mark.parametrize(("kind", "head", "point"), [("srt", "1", ","), ("vtt", "WEBVTT\n", r"\.")])
def test_subtitles(whisper, kind, head, point):
    text = whisper.client.audio.transcriptions.create(
        model="m", file=as_file(speech(SHORT)), response_format=kind, language="en"
    )
    assert re.fullmatch(rf"{head}\n00:00:00{point}000 --> 00:00:0[1-3]{point}\d{{3}}\n\w.* today\.\n\n", text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"file": ("a.wav", b"RIFF junk")}, "not audio"),
        ({"file": as_file(np.zeros(0, np.float32))}, "empty"),
        ({"file": as_file(np.full(99, np.nan, np.float32))}, "not numbers"),
        ({"file": an_hour_and_more()}, "at most"),
        ({"language": "klingon"}, "klingon"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(whisper, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        whisper.client.audio.transcriptions.create(**{"model": "m", "file": as_file(speech(SHORT))} | options)
