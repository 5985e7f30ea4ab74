"""The rules of docs/architecture.md that a compiler does not check."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
LAYERS = ["base", "ops", "transport", "ep", "checkpoint", "moe", "model", "engine"]


def sources():
    files = [(path, path.relative_to(SOURCE).parts[0], path.read_text()) for path in SOURCE.glob("*/**/*.*")]
    assert {layer for _, layer, _ in files} == set(LAYERS)
    return files


def test_a_folder_includes_only_folders_below_it():
    for path, layer, text in sources():
        allowed = {"moiety", *LAYERS[: LAYERS.index(layer) + 1]}
        assert set(re.findall(r'#include "(\w+)/', text)) <= allowed, path


def test_only_ops_and_transport_touch_device_memory():
    for path, layer, text in sources():
        assert layer in ("base", "ops", "transport") or not re.search(r"(\.|->)address[<(]", text), path


def test_only_the_families_know_models_by_name():
    for path, _, text in sources():
        if "families" not in path.parts:
            assert not re.search(
                r'"(deepseek|kimi|granite|mixtral|glm|qwen|olmoe|gpt_oss|gemma|minimax)', text
            ), path
