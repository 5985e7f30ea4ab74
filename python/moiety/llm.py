"""`LLM`, the Python API of the engine."""

import functools
import itertools
import os
import reprlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self, Unpack

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray
from tqdm import tqdm

from moiety import _arrays, _core
from moiety._core import CheckpointError, InvalidArgumentError
from moiety._flag import Flag
from moiety.engine import client, convert, hub
from moiety.engine.args import ENGINE, EngineArgs, engine_options, shows_engine_args
from moiety.engine.completion import Completion
from moiety.inputs import CheckedPrompt, Prompt
from moiety.outputs import CompletionOutput, PromptReport, RequestOutput
from moiety.sampling_params import SamplingParams, generation_overrides
from moiety.text import budget, chat, media
from moiety.text.grammar import GrammarMatcher, StructuredOutputsParams, caching_compiler
from moiety.text.parsers import AnswerFinder, OutputParser, choose_output_parser
from moiety.text.tokenizer import MAX_TRUNCATED_TOKENS, Tokenizer, find_tokenizer

__all__ = ["LLM", "Conversation", "Params", "Prompt"]

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
ProgressBar = bool | Callable[..., Any]
"""Whether to show a tqdm bar, or a function that makes one."""


def _load_tokenizer(
    model: Path, chosen: str | os.PathLike[str] | None, trust_remote_code: bool, how: hub.Download
) -> Tokenizer | None:
    """The chosen tokenizer, or else the model's own if it has one."""
    if chosen is None:
        source = find_tokenizer(model)
        return Tokenizer(source, trust_remote_code) if source else None
    with hub.preview_tokenizer(os.fspath(chosen), trust_remote_code, how) as path:
        if not (source := find_tokenizer(path)):
            raise CheckpointError(f"tokenizer is {os.fspath(chosen)!r}, which has no tokenizer")
        tokenizer = Tokenizer(source, trust_remote_code)
    if model.is_file():
        tokenizer.check_fits(model, os.fspath(chosen))
    return tokenizer


class LLM:
    """A model running on worker processes. Methods may be called from several threads at once.

    `model` is a folder, a GGUF file, a hub id, or a hub id with a tag for its GGUF files: owner/name:Q4_K_M.
    A model with no tokenizer works on token ids. `EngineArgs` declares the engine's options, and
    docs/usage.md describes them.
    """

    @shows_engine_args
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: Annotated[
            str | os.PathLike[str] | None,
            Flag(
                ENGINE, "A folder, hub id or GGUF file whose tokenizer replaces the model's.", type=str | None
            ),
        ] = None,
        trust_remote_code: Annotated[
            bool, Flag(ENGINE, "Run the tokenizer code that comes with a model.")
        ] = False,
        revision: Annotated[
            str | None, Flag(ENGINE, "A branch, tag or commit of the model on the hub.")
        ] = None,
        download_dir: Annotated[
            str | os.PathLike[str] | None,
            Flag(ENGINE, "The cache of downloads. Default: Hugging Face's.", type=str | None),
        ] = None,
        skip_tokenizer_init: bool = False,
        override_generation_config: Mapping[str, Any] | str | None = None,
        **args: Unpack[EngineArgs],
    ) -> None:
        options = engine_options(args)
        self._default_params = SamplingParams(**generation_overrides(override_generation_config))
        self._request_ids = itertools.count()
        name, how = os.fspath(model), hub.Download(revision, download_dir)
        with ExitStack() as previews:
            options.model = path = previews.enter_context(hub.preview(name, trust_remote_code, how))
            # Checked before the weights download, and before transformers reports a bad config its own way.
            _core.Engine.check_config(options)
            self.tokenizer: Tokenizer | None = None
            if not skip_tokenizer_init:
                # The revision is of the model's repository.
                own = how if tokenizer == name else how._replace(revision=None)
                self.tokenizer = _load_tokenizer(path, tokenizer, trust_remote_code, own)
            if self.tokenizer and self.tokenizer.end_token is not None:
                options.extra_end_tokens = [self.tokenizer.end_token]
            # With dummy weights the previewed files are the model, and a rank that restarts reads them again.
            self._previews = previews.pop_all() if options.load_format == "dummy" else ExitStack()
        if options.load_format != "dummy":
            options.model = path = hub.find_weights(name, path, how)
        self.engine = client.start(options)
        self.path = path
        """The model's folder, or its GGUF file."""
        self.folder = path.parent if path.is_file() else path
        self.tokenizer_source = os.fspath(path if tokenizer is None else tokenizer)
        if self.tokenizer and (template := self.output_parser().chat_template):
            self.tokenizer.chat_template = template

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the ranks. Later calls raise an Error."""
        self.engine.close()
        self._previews.close()

    def ranks(self) -> list[_core.RankInfo]:
        return self.engine.ranks()

    def resize(self, data_parallel_size: int) -> None:
        """Add or drain replicas while requests go on, and return when that is done."""
        checked = convert.fill(_core.EngineOptions(), data_parallel_size=data_parallel_size)
        # The callback runs Python code, which lets a Ctrl-C raise.
        self.engine.resize(checked.data_parallel_size or 0, lambda: None)

    def stats(self) -> _core.EngineStats:
        return self.engine.stats()

    def health(self) -> _core.EngineHealth:
        return self.engine.health()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers' object."""
        return self.need_tokenizer("get_tokenizer").hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A copy of the parameters of a call that gives none."""
        return self._default_params.clone()

    def reset_prefix_cache(self) -> bool:
        """Have later requests find no prefix in memory, and no reply to draft from. Always succeeds."""
        self.engine.reset_prefix_cache()
        return True

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = False,
    ) -> list[RequestOutput]:
        """Complete the prompts as one batch. `sampling_params` is for all, or a list with one each."""
        is_one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        batch: list[Any] = [prompts] if is_one else list(prompts)
        return self._generate(batch, self._params_for(len(batch), sampling_params), use_tqdm)

    def _generate(
        self,
        batch: list[Prompt],
        params: list[SamplingParams],
        use_tqdm: ProgressBar,
        kept_tokens: Collection[int] = (),
    ) -> list[RequestOutput]:
        inputs = list(map(self._read, batch, params))
        results = [
            RequestOutput(prompt.text, prompt.token_ids, [], request_id=str(next(self._request_ids)))
            for prompt in inputs
        ]
        with ExitStack() as stack:
            make_bar = use_tqdm if callable(use_tqdm) else tqdm
            bar = stack.enter_context(make_bar(total=len(batch), desc="Prompts")) if use_tqdm else None
            for number, chunk, report in self._run(inputs, params, kept_tokens):
                result = results[number]
                result.outputs += [CompletionOutput(i) for i in range(len(result.outputs), params[number].n)]
                result.outputs[chunk.index].extend(chunk)
                if report and chunk.index == 0:
                    result.prompt_logprobs, result.num_cached_tokens = report.logprobs, report.cached_tokens
                if (
                    bar is not None
                    and chunk.finish_reason
                    and all(each.finish_reason for each in result.outputs)
                ):
                    bar.update()
        return results

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or a list of them."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: Sequence[Any] = messages if several else [messages]
        params = self._params_for(len(conversations), sampling_params)
        options = {
            **chat.ending_options(add_generation_prompt, continue_final_message),
            **({"chat_template": chat_template} if chat_template else {}),
            **(chat_template_kwargs or {}),
        }
        prompts = [
            self._chat_prompt(item, options, tools, self.longest_text(own))
            for item, own in zip(conversations, params, strict=True)
        ]
        markers = self.output_parser(options.get("chat_template")).shown_markers
        return self._generate(prompts, params, use_tqdm, self.need_tokenizer("a chat").special_ids(markers))

    def chat_prompt(
        self,
        messages: Conversation,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Prompt:
        """A conversation in the model's chat template, as a prompt for `generate` or `stream`."""
        return self._chat_prompt(messages, chat_template_kwargs or {}, tools, self.engine.max_model_len)

    def _chat_prompt(
        self,
        messages: Conversation,
        options: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] | None,
        most_tokens: int,
    ) -> Prompt:
        tokenizer = self.need_tokenizer("a chat")
        options = {**({"tools": tools} if tools else {}), **options}
        text = chat.render(tokenizer, self.output_parser(options.get("chat_template")), messages, options)
        # The template has placed the special tokens already.
        return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, most_tokens, add_special=False)}

    def longest_text(self, params: SamplingParams) -> int:
        """The most tokens that the text of a prompt with these parameters may have."""
        context = self.engine.max_model_len
        return context if params.truncate_prompt_tokens is None else max(context, MAX_TRUNCATED_TOKENS)

    def output_parser(self, template: str | None = None) -> OutputParser:
        """The model's formats for reasoning and tool calls, by its own chat template or this one."""
        return choose_output_parser(
            self.engine.model_type, template or self.need_tokenizer("a chat").chat_template
        )

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        kept_tokens: Collection[int] = (),
    ) -> Generator[CompletionOutput, None, None]:
        """Yield a completion's new output as it comes. Closing or dropping the iterator cancels it.

        `kept_tokens` are special tokens that stay in the text despite `skip_special_tokens`.
        """
        (params,) = self._params_for(1, sampling_params)
        for _, chunk, _ in self._run([self._read(prompt, params)], [params], kept_tokens):
            yield chunk

    def logits(self, token_ids: Iterable[int], prompt_len: int | None = None) -> NDArray[np.float32]:
        """The logits at every position. Positions from `prompt_len` on are computed as in decode."""
        ids = convert.token_ids(token_ids)
        try:
            request = self.engine.submit_logits(ids, prompt_len)
        except TypeError:
            raise InvalidArgumentError(
                f"prompt_len is {prompt_len!r}, but it must be from 0 to {len(ids)}"
            ) from None
        with client.Requests(self.engine, [request]) as outputs:
            return np.concatenate([output.logits for output in outputs]).reshape(len(ids), -1)

    @functools.cached_property
    def vocabulary(self) -> LLTokenizer:
        """The vocabulary as llguidance needs it for grammars."""
        tokenizer = self.need_tokenizer("structured output")
        return tokenizer.vocabulary(self.engine.vocab_size, self.engine.end_tokens)

    @functools.cached_property
    def _compile(self) -> Callable[[str], GrammarMatcher]:
        return caching_compiler(self.vocabulary)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        kept_tokens: Collection[int] = (),
        new_answer_finder: Callable[[], AnswerFinder | None] = lambda: None,
    ) -> list[tuple[_core.Request, Completion]]:
        """Each sample's request and the Completion that reads it, for a caller that polls the engine."""
        return self._prepare(self._read(prompt, params), params, kept_tokens, new_answer_finder)

    def _prepare(
        self,
        prompt: CheckedPrompt,
        params: SamplingParams,
        kept_tokens: Collection[int] = (),
        new_answer_finder: Callable[[], AnswerFinder | None] = lambda: None,
    ) -> list[tuple[_core.Request, Completion]]:
        if params.stop_strings():
            self.need_tokenizer("a stop string")
        bad_words = [
            self.need_tokenizer("bad_words").encode(text, self.engine.max_model_len, add_special=False)
            for text in params.bad_spellings()
        ]
        resumed = prompt.resumed
        # The engine checks the ids too, but only after the grammar and the tokenizer have read these.
        if resumed and not all(0 <= token < self.engine.vocab_size for token in prompt.token_ids):
            raise InvalidArgumentError("a token id in the prompt is outside the vocabulary")
        matcher = self._matcher_after(params.structured_outputs, resumed)
        samples = []
        for index, sample in enumerate(params.per_sample(bad_words)):
            budget.check()
            request = prompt.request(sample)
            if matcher:
                request.allow(matcher.allowed)
            own_matcher = matcher.copy() if matcher else None
            finder = new_answer_finder() if params.stop else None
            completion = Completion(
                index,
                prompt.token_ids,
                params,
                self.tokenizer,
                own_matcher,
                kept_tokens,
                finder,
                len(resumed),
            )
            samples.append((request, completion))
        return samples

    def _matcher_after(self, structure: object, tokens: list[int]) -> GrammarMatcher | None:
        if structure is None:
            return None
        if not isinstance(structure, StructuredOutputsParams):
            raise InvalidArgumentError("structured_outputs must be a StructuredOutputsParams")
        matcher = self._compile(structure.as_grammar())
        return matcher.after(tokens) if tokens else matcher

    def _run(
        self, prompts: list[CheckedPrompt], params: list[SamplingParams], kept_tokens: Collection[int] = ()
    ) -> Iterator[tuple[int, CompletionOutput, PromptReport | None]]:
        """Yield (the prompt's number, new output, the prompt's report or None) until all have ended."""
        samples = [
            (number, request, completion)
            for number, (prompt, settings) in enumerate(zip(prompts, params, strict=True))
            for request, completion in self._prepare(prompt, settings, kept_tokens)
        ]
        ids = self.engine.submit([request for _, request, _ in samples])
        with client.Requests(self.engine, ids) as outputs:
            by_id = dict(zip(ids, samples, strict=True))
            for output in outputs:
                number, _, completion = by_id[output.id]
                chunk = completion.advance(self.engine, output)
                if chunk.finish_reason:
                    outputs.cancel(output.id)
                yield number, chunk, completion.report(output)

    def _read(self, prompt: Prompt, params: SamplingParams) -> CheckedPrompt:
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        media.refuse_media(fields)
        text, rows = fields.get("prompt"), None
        if fields.get("prompt_embeds") is not None:
            if fields.get("prompt_token_ids") is not None:
                raise InvalidArgumentError("a prompt has both prompt_token_ids and prompt_embeds")
            types, shape = [*_arrays.FLOATS, "float64"], [None, self.engine.hidden_size]
            array = _arrays.read("prompt_embeds", fields["prompt_embeds"], types, shape)
            ids, rows = [], array.converted("float32").data
        elif "prompt_token_ids" in fields:
            ids = convert.token_ids(fields["prompt_token_ids"])
        elif isinstance(text, str):
            ids = self.need_tokenizer("a text prompt").encode(text, self.longest_text(params))
        else:
            raise InvalidArgumentError(
                f"a prompt needs text, prompt_token_ids or prompt_embeds; it is {reprlib.repr(prompt)}"
            )
        checked = CheckedPrompt(text, ids, rows, fields.get("prompt_len"), fields.get("cache_salt") or "")
        return checked.truncated(params.kept_prompt_tokens(self.engine.max_model_len))

    def _params_for(self, count: int, params: Params) -> list[SamplingParams]:
        each = list(params) if isinstance(params, Sequence) else [params or self._default_params] * count
        if len(each) != count or not all(isinstance(item, SamplingParams) for item in each):
            raise InvalidArgumentError(
                f"sampling_params must be a SamplingParams, or a list of {count} of them"
            )
        return each

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer, and none was loaded from {self.path}")
        return self.tokenizer
