"""A reply in each format of tool calls, and what it means."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The forecast for a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "save_note",
            "description": "Keeps a note",
            "parameters": {
                "type": "object",
                "properties": {
                    "text": {"type": "string"},
                    "tags": {"type": "array", "items": {"type": "string"}},
                },
                "required": ["text"],
            },
        },
    },
]

_WEATHER = '{"city": "Zürich", "days": 3}'
_NOTE = r'{"text": "a < \"b\"\n  c", "tags": ["x"]}'
_TEXT = 'a < "b"\n  c'
_CALLS = [("get_weather", {"city": "Zürich", "days": 3}), ("save_note", {"text": _TEXT, "tags": ["x"]})]
_FIRST = f'{{"name": "get_weather", "arguments": {_WEATHER}}}'
_SECOND = f'{{"name": "save_note", "arguments": {_NOTE}}}'
_WHY, _SAID = "They want the weather.", "Let me look."

# A name of a reasoning parser that goes with each sample. Every reply opens its reasoning itself.
REASONING_PARSER = {
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "gemma4": "gemma4",
    "glm45": "glm45",
    "glm47": "glm47",
    "hermes": "qwen3",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "openai": "openai_gptoss",
}

# The tool call parser: the reply, its reasoning, its content and its calls.
SAMPLES = {
    "deepseek_v3": (
        f"<think>\n{_WHY}\n</think>\n\n{_SAID}<｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n```json\n{_WEATHER}\n```<｜tool▁call▁end｜>\n"
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>save_note\n```json\n{_NOTE}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "deepseek_v31": (
        f"<think>{_WHY}</think>{_SAID}<｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{_WEATHER}<｜tool▁call▁end｜>"
        f"<｜tool▁call▁begin｜>save_note<｜tool▁sep｜>{_NOTE}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "deepseek_v32": (
        f"<think>{_WHY}</think>{_SAID}\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="save_note">\n'
        f'<｜DSML｜parameter name="text" string="true">{_TEXT}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="tags" string="false">["x"]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "deepseek_v4": (
        f"<think>{_WHY}</think>{_SAID}\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="save_note">\n'
        f'<｜DSML｜parameter name="text" string="true">{_TEXT}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="tags" string="false">["x"]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "gemma4": (
        f"<|channel>thought\n{_WHY}\n<channel|>{_SAID}"
        '<|tool_call>call:get_weather{city:<|"|>Zürich<|"|>,days:3}<tool_call|>'
        f'<|tool_call>call:save_note{{tags:[<|"|>x<|"|>],text:<|"|>{_TEXT}<|"|>}}<tool_call|>',
        _WHY,
        _SAID,
        _CALLS,
    ),
    "glm45": (
        f"\n<think>{_WHY}</think>\n{_SAID}\n<tool_call>get_weather\n"
        "<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>save_note\n"
        f"<arg_key>text</arg_key>\n<arg_value>{_TEXT}</arg_value>\n"
        '<arg_key>tags</arg_key>\n<arg_value>["x"]</arg_value>\n</tool_call>',
        _WHY,
        _SAID,
        _CALLS,
    ),
    "glm47": (
        f"<think>{_WHY}</think>{_SAID}<tool_call>get_weather"
        "<arg_key>city</arg_key><arg_value>Zürich</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>save_note"
        f"<arg_key>text</arg_key><arg_value>{_TEXT}</arg_value>"
        '<arg_key>tags</arg_key><arg_value>["x"]</arg_value></tool_call>',
        _WHY,
        _SAID,
        _CALLS,
    ),
    "granite": (f"<|tool_call|>[{_FIRST}, {_SECOND}]", "", "", _CALLS),
    "hermes": (
        f"<think>\n{_WHY}\n</think>\n\n{_SAID}\n"
        f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "kimi_k2": (
        f"<think>{_WHY}</think>{_SAID}<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{_WEATHER}<|tool_call_end|>"
        f"<|tool_call_begin|>functions.save_note:1<|tool_call_argument_begin|>{_NOTE}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "minimax_m2": (
        f"<think>\n{_WHY}\n</think>\n\n{_SAID}\n<minimax:tool_call>\n"
        '<invoke name="get_weather">\n<parameter name="city">Zürich</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="save_note">\n'
        f'<parameter name="text">{_TEXT}</parameter>\n<parameter name="tags">["x"]</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
        _WHY,
        _SAID,
        _CALLS,
    ),
    "mistral": (f"[TOOL_CALLS][{_FIRST}, {_SECOND}]", "", "", _CALLS),
    "openai": (
        f"<|channel|>analysis<|message|>{_WHY}<|end|>"
        f"<|start|>assistant<|channel|>commentary<|message|>{_SAID}<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json"
        f"<|message|>{_WEATHER}",
        _WHY,
        _SAID,
        _CALLS[:1],
    ),
    "qwen3_coder": (
        f"{_SAID}\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=save_note>\n"
        f'<parameter=text>\n{_TEXT}\n</parameter>\n<parameter=tags>\n["x"]\n</parameter>\n'
        "</function>\n</tool_call>",
        "",
        _SAID,
        _CALLS,
    ),
}
