"""The served model: its names, its chat format and its default sampling."""

import reprlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from moiety._core import InvalidArgumentError
from moiety.llm import LLM
from moiety.sampling_params import SamplingParams
from moiety.server.errors import ApiError, log
from moiety.server.options import ServerOptions
from moiety.server.protocol import Body, Conversation, Generation
from moiety.server.settings import ChatSettings, read_sampling_defaults, read_sampling_overrides
from moiety.text.chat import ending_options, render, with_thinking_switch

__all__ = ["ChatSettings", "ServedModel"]

Kind = TypeVar("Kind", bound=Body)


class ServedModel:
    """An LLM with what the API adds to it: names, an output parser and default sampling parameters."""

    def __init__(self, llm: LLM, names: list[str], options: ServerOptions, chat: ChatSettings) -> None:
        self.llm = llm
        self.names = names
        self.options = options
        self.created = int(time.time())
        self._template_kwargs = chat.template_kwargs
        self._defaults = read_sampling_defaults(llm) if options.generation_config == "auto" else {}
        self._defaults |= read_sampling_overrides(llm, options)
        self._most_tokens: int | None = self._defaults.pop("max_tokens", None)
        self._token_bytes: Callable[[list[int]], bytes] | None = None

        tokenizer = llm.tokenizer
        own_template = chat.template or (tokenizer.chat_template if tokenizer else "")
        self.dialect = chat.choose_dialect(llm.engine.model_type, own_template)
        """The model's OutputParser."""
        if tokenizer is None:
            return
        if template := chat.template or (None if own_template else self.dialect.chat_template):
            tokenizer.chat_template = template
        if tokenizer.has_chat_template:
            chat.try_template(tokenizer, self.dialect, llm.tokenizer_source)
        try:
            self._token_bytes = llm.vocabulary.decode_bytes
        except InvalidArgumentError as error:
            log.warning("%s", error)

    def read(self, kind: type[Kind], fields: dict[str, Any]) -> Kind:
        body = kind.read(fields)
        if body.model:
            self.require_name(body.model)
        return body

    def require_name(self, name: str) -> None:
        if name not in self.names:
            message = f"the model {reprlib.repr(name)} does not exist; this server has {self.names[0]!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def require_room(self, completions: int) -> None:
        if completions > (most := self.options.max_num_queued_reqs):
            raise ApiError(f"the request asks for {completions} completions, and the queue takes {most}", "n")

    def sampling(self, body: Generation, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        """A request's sampling parameters. -1 is llama.cpp's way to ask for no limit, or a random seed."""
        for name, count in (("logprobs", logprobs), ("prompt_logprobs", body.prompt_logprobs)):
            if count is not None and not 0 <= count <= self.options.max_logprobs:
                raise ApiError(f"{name} must be from 0 to {self.options.max_logprobs} (max_logprobs)", name)
        if body.prompt_logprobs is not None and body.stream:
            raise ApiError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if len(body.allowed_token_ids or ()) > self.llm.engine.vocab_size:
            raise ApiError("allowed_token_ids is longer than the vocabulary", "allowed_token_ids")
        limits = [limit for limit in (max_tokens, self._most_tokens) if limit is not None and limit != -1]
        try:
            bias = {int(token): value for token, value in body.logit_bias.items()}
        except ValueError:
            raise ApiError("the keys of logit_bias must be token ids", "logit_bias") from None
        return SamplingParams(
            **self._defaults | body.plain_params(),
            n=body.n,
            logit_bias=bias,
            seed=None if body.seed == -1 else body.seed,
            max_tokens=min(limits, default=None),
            stop=[stop for stop in body.stop if stop],
            stop_token_ids=body.stop_token_ids,
            logprobs=logprobs,
            prompt_logprobs=body.prompt_logprobs,
            allowed_token_ids=body.allowed_token_ids or None,
            bad_words=body.bad_words,
            truncate_prompt_tokens=body.truncate_prompt_tokens or None,
        )

    def render(self, body: Conversation) -> str:
        tokenizer = self.llm.need_tokenizer("a chat")
        # transformers' own options would let a client run a template of its own.
        if reserved := sorted(body.chat_template_kwargs.keys() & tokenizer.render_options - {"documents"}):
            raise ApiError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
        options = body.model_dump(include={"documents", "reasoning_effort"}, exclude_none=True)
        if body.tools:
            options["tools"] = [tool.model_dump() for tool in body.tools]
        options |= ending_options(body.add_generation_prompt, body.continue_final_message)
        # The request's effort overrides the server's default for the switch.
        options = self._template_kwargs | with_thinking_switch(options | body.chat_template_kwargs)
        return render(tokenizer, self.dialect, [message.model_dump() for message in body.messages], options)

    def check_prompt(self, prompt: str | list[int], params: SamplingParams | None = None) -> None:
        if isinstance(prompt, str):
            longest = self.llm.longest_text(params or SamplingParams())
            self.llm.need_tokenizer("a text prompt").check_prompt(prompt, longest)

    def encode(
        self, prompt: str | list[int], add_special: bool, params: SamplingParams | None = None
    ) -> list[int]:
        """A prompt's token ids. Checks the length before each sample gets a copy; the engine does after."""
        most, params = self.llm.engine.max_model_len, params or SamplingParams()
        kept = params.kept_prompt_tokens(most)
        if isinstance(prompt, str):
            prompt = self.llm.need_tokenizer("a text prompt").encode(
                prompt, self.llm.longest_text(params), add_special
            )
        prompt = prompt[-kept:] if kept else prompt
        if len(prompt) >= most:
            raise InvalidArgumentError(
                f"the prompt is too long: it has {len(prompt)} tokens, "
                f"and max_model_len is {most}, for the prompt and the answer together"
            )
        return prompt

    def token_bytes(self, token: int) -> bytes:
        if self._token_bytes:
            return self._token_bytes([token])
        return (self.llm.tokenizer.piece(token) if self.llm.tokenizer else f"token_id:{token}").encode()

    def token_text(self, token: int) -> str:
        """A token's text. Part of a character is spelled as OpenAI does, so that no two look alike."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
