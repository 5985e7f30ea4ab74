"""The endpoint /v1/chat/completions."""

import reprlib
import secrets
from dataclasses import replace

from moiety.outputs import CompletionOutput, Logprob
from moiety.server.answer import LEAST_LOGPROB, Answer, prompt_logprobs
from moiety.server.body import check_schema
from moiety.server.errors import ApiError
from moiety.server.jobs import Update
from moiety.server.model import ServedModel
from moiety.server.protocol import ChatBody, Object, ToolSpec
from moiety.text import parsers
from moiety.text.grammar import StructuredOutputsParams


class _Reply:
    """One choice's text, parsed into reasoning, content and calls."""

    def __init__(self, parser: parsers.StreamingParser, body: ChatBody) -> None:
        self._parser = parser
        self._body = body
        self.calls = 0

    @property
    def awaits_results(self) -> bool:
        return self.calls > 0 and not self._parser.is_cut_in_call

    def events(self, chunk: CompletionOutput) -> list[parsers.Event]:
        """What the chunk adds to the reply, without the parts that the request has turned down."""
        events = self._parser.add(chunk.text)
        if chunk.finish_reason == "length" or chunk.stop_reason is not None:
            events += self._parser.cut(chunk.stop_reason if isinstance(chunk.stop_reason, str) else "")
        elif chunk.finish_reason:
            events += self._parser.finish()
        return list(filter(self._is_wanted, events))

    def _is_wanted(self, event: parsers.Event) -> bool:
        if isinstance(event, parsers.Content | parsers.Reasoning):
            return self._body.include_reasoning or isinstance(event, parsers.Content)
        self.calls += isinstance(event, parsers.CallStart)
        return self.calls == 1 or self._body.parallel_tool_calls

    def read(self, chunk: CompletionOutput) -> Object:
        """The fields of the message that the chunk adds to."""
        fields: Object = {}
        calls: dict[int, Object] = {}
        index = self.calls - 1
        for event in self.events(chunk):
            if isinstance(event, parsers.Content):
                fields["content"] = fields.get("content", "") + event.text
            elif isinstance(event, parsers.Reasoning):
                # Clients know the reasoning by either name.
                fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + event.text
            elif isinstance(event, parsers.CallStart):
                index += 1
                function = {"arguments": "", "name": event.name}
                calls[index] = {
                    "function": function,
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                }
            else:
                calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += (
                    event.text
                )
        if calls:
            fields["tool_calls"] = [
                {"index": i, **call} if self._body.stream else call for i, call in calls.items()
            ]
        return fields


def _usable_tools(body: ChatBody) -> list[parsers.Tool]:
    tools = [parsers.Tool(tool.function.name, tool.function.parameters) for tool in body.tools]
    for tool in tools:
        check_schema(tool.parameters, "tools")
    if isinstance(choice := body.tool_choice, ToolSpec):
        named = [tool for tool in tools if tool.name == choice.function.name]
        if not named:
            raise ApiError(
                f"tool_choice names {reprlib.repr(choice.function.name)}, which is not in tools",
                "tool_choice",
            )
        return named[:1]
    if choice == "required" and not tools:
        raise ApiError('tool_choice is "required", but there are no tools', "tool_choice")
    return [] if choice == "none" else tools


class ChatAnswer(Answer):
    """A chat completion request, and the format of its response."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Object) -> None:
        body = self._body = model.read(ChatBody, fields)
        super().__init__(model, body)
        model.require_room(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = model.sampling(body, body.token_limit, body.top_logprobs if body.logprobs else None)
        tools = _usable_tools(body)
        must_call = body.tool_choice not in ("none", "auto")
        wanted = None if must_call else body.constraint()
        strict = {tool.function.name for tool in body.tools if tool.function.strict}
        # The model is free, but for the arguments of strict tools.
        is_free = not must_call and wanted is None
        output_parser = self._output_parser(needs_tools=bool(tools), forces_them=must_call)

        prompt = model.render(body)
        begun = (body.messages[-1].plain()["content"] or "") if body.continue_final_message else ""
        ids = model.encode(prompt, bool(body.add_special_tokens), params)
        if not is_free or (tools and strict):
            grammar = output_parser.grammar(
                prompt,
                model.llm.vocabulary,
                answer=wanted,
                tools=[replace(tool, is_strict=not is_free or tool.name in strict) for tool in tools],
                parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, ToolSpec),
                begun=begun,
                free_text=is_free,
            )
            params.structured_outputs = StructuredOutputsParams(grammar=grammar)
        markers = model.llm.need_tokenizer("a chat").special_ids(output_parser.markers_to_read(tools))
        self.samples = model.llm.prepare(
            {"prompt_token_ids": ids, "cache_salt": body.cache_salt},
            params,
            markers,
            lambda: output_parser.answer_finder(prompt, tools, begun),
        )
        self.prompt_tokens = len(ids)
        if body.return_token_ids:
            self._once = {"prompt_token_ids": ids}
        self.check_scored(body.prompt_logprobs, "prompt_logprobs")
        self.is_slow_to_write = body.logprobs
        self.is_slow_to_read = body.logprobs or any(
            each is not None for each in (params.structured_outputs, body.prompt_logprobs)
        )
        self._replies = [_Reply(output_parser.parser(prompt, tools, begun), body) for _ in range(body.n)]

    def _output_parser(self, needs_tools: bool, forces_them: bool) -> parsers.OutputParser:
        if self.model.dialect.has_tools or not needs_tools:
            return self.model.dialect
        if forces_them:  # A grammar can make any model write a call.
            return parsers.choose_output_parser("", "", "hermes", self.model.options.reasoning_parser)
        raise ApiError(
            "this model has no known format for tools; force a call with tool_choice, "
            "or start the server with --tool-call-parser",
            "tools",
        )

    def _tail(self, updates: list[Update]) -> Object:
        is_scored = self._body.prompt_logprobs is not None
        return super()._tail(updates) | (
            {"prompt_logprobs": prompt_logprobs(updates[0].report)} if is_scored else {}
        )

    def describe(self, update: Update) -> Object:
        chunk, reply = update.chunk, self._replies[update.choice]
        message = reply.read(chunk)
        if update.report:
            nothing = None if "tool_calls" in message and not self.stream else ""
            message = {"role": "assistant", "content": nothing} | message
        if chunk.finish_reason == "stop" and reply.awaits_results:
            chunk.finish_reason = "tool_calls"
        logprobs = None
        if chunk.logprobs is not None:
            logprobs = {"content": list(map(self._logprobs, chunk.token_ids, chunk.logprobs))}
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, sampled: int, entry: dict[int, Logprob]) -> Object:
        def describe(token: int) -> Object:
            return {
                "token": self.model.token_text(token),
                "logprob": max(entry[token].logprob, LEAST_LOGPROB),
                "bytes": list(self.model.token_bytes(token)),
            }

        top = sorted(entry, key=lambda token: entry[token].rank)[: self._body.top_logprobs]
        return describe(sampled) | {"top_logprobs": list(map(describe, top))}
