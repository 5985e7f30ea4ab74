"""Values that a model spells as JSON or as Python does."""

import ast
import json

from moiety.text.parsers.json_text import is_json

# Some templates, such as Qwen3-Coder's, show the model its earlier values as Python prints them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class _JsonWords(ast.NodeTransformer):
    """Lets JSON's words stand in a Python literal, since models mix the two."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def as_json(text: str) -> str | None:
    """A value as JSON, if it is JSON or a literal of Python's."""
    text = _PYTHON_WORDS.get(text.strip(), text.strip())
    if is_json(text):
        return text
    if not text.startswith(("[", "{")):
        return None
    try:
        value = ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))
        # Encoding raises for a lone surrogate, which a literal can spell.
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return None
