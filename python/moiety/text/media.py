"""The refusal of images, audio, video and files. Of a multimodal checkpoint, only the text model runs."""

from collections.abc import Mapping, Sized
from typing import Any

from moiety._core import InvalidArgumentError

TEXT_ONLY = "moiety runs only the text model"

# The fields in which the clients of OpenAI, transformers, Ollama, vLLM, SGLang and llama.cpp send media.
_FIELDS = """
    audio audio_data audio_url file image image_data image_embeds image_pil image_url images input_audio
    multi_modal_data multimodal_data video video_data video_url videos
    """.split()  # noqa: SIM905


def _is_filled(value: Any) -> bool:
    return bool(len(value) if isinstance(value, Sized) else value)  # An array has no truth value.


def media_field(fields: Mapping[str, Any]) -> str | None:
    """The name of a field that holds media, in a request, a prompt, a message or a part."""
    return next((name for name in _FIELDS if _is_filled(fields.get(name))), None)


def refuse_media(fields: Mapping[str, Any]) -> None:
    if name := media_field(fields):
        raise InvalidArgumentError(f"{name} is not supported; {TEXT_ONLY}")
