"""Completions that are held to a schema or a grammar."""

import json
import re

import jsonschema
import pytest

from moiety import LLM, InvalidArgumentError, SamplingParams, StructuredOutputsParams
from moiety.text.parsers import TOOL_CALL_PARSERS, Tool, choose_output_parser

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 22, None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model) as opened:
        yield opened


def held_to(**structure):
    return SamplingParams(
        n=4, seed=1, max_tokens=200, structured_outputs=StructuredOutputsParams(**structure)
    )


def test_each_sample_fits_whatever_runs_beside_it(llm, text_model):
    pattern = "[a-c]{3}-é[0-9]+"  # Not \d, whose digits depend on the version of Unicode.
    params = [held_to(json=SCHEMA), held_to(regex=pattern), held_to(grammar='start: "x" | "yz"')]
    alone = [llm.generate("Hi", each)[0] for each in params]
    for output in alone[0].outputs:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    assert all(re.fullmatch(pattern, output.text) for output in alone[1].outputs)
    assert {output.text for output in alone[2].outputs} <= {"x", "yz"}
    assert len({output.text for output in alone[0].outputs}) == 4
    assert {output.finish_reason for output in alone[0].outputs + alone[2].outputs} == {"stop"}
    with LLM(text_model, data_parallel_size=2, pipeline_parallel_size=2, max_num_batched_tokens=5) as other:
        assert other.generate(["Hi"] * 4, [*params, SamplingParams()])[:3] == alone


def test_keywords_that_constrain_nothing_are_served(llm):
    properties = {
        "format": {"type": "string", "format": "file-path", "maxLength": 3},
        "uniqueItems": {
            "type": "array",
            "uniqueItems": False,
            "items": {"const": {"format": "x"}},
            "maxItems": 2,
        },
        "day": {"type": "string", "format": "date"},
        "file": {"anyOf": [{"not": {}}, {"$ref": "#/components/File"}]},
    }
    schema = SCHEMA | {
        "components": {"File": {"type": "string", "format": "path", "maxLength": 2}},
        "properties": properties,
        "required": list(properties),
        "propertyNames": {"type": "string"},
    }
    for given in (schema, json.dumps(schema)):
        for output in llm.generate("Hi", held_to(json=given))[0].outputs:
            jsonschema.validate(value := json.loads(output.text), schema)
            assert re.fullmatch(r"\d{4}-\d\d-\d\d", value["day"])
    tools = [Tool("f", schema)]
    for name in TOOL_CALL_PARSERS:
        grammar = choose_output_parser("", "", name).grammar("", llm.vocabulary, tools=tools)
        assert llm.generate("Hi", held_to(grammar=grammar))[0].outputs[0].text


def test_a_reader_that_pauses_holds_up_nobody_else(llm):
    params = held_to(json=SCHEMA)
    params.n = 1
    paused = llm.stream("Hi", params)
    text = next(paused).text
    assert llm.generate("Hi", SamplingParams(max_tokens=30, ignore_eos=True))[0].outputs[0].finish_reason
    assert text + "".join(chunk.text for chunk in paused) == llm.generate("Hi", params)[0].outputs[0].text


@pytest.mark.parametrize(
    "structure",
    [
        {},
        {"json": "{"},
        {"json": {"type": "colour"}},
        {"json": {"enum": {1}}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"type": "object", "propertyNames": {"type": "string", "maxLength": 1}}},
        {"regex": "("},
        {"grammar": 5},
    ],
    ids=str,
)
def test_a_bad_structure_is_refused(llm, structure):
    with pytest.raises(InvalidArgumentError, match=r"structured_outputs|schema or grammar"):
        llm.generate("Hi", held_to(**structure))
