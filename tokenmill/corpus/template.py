"""`text_template`: a document made of several fields. A template is data: it can name fields, and do nothing else."""

import string
from typing import NamedTuple

from ..errors import TokenmillError


class Template(NamedTuple):
    """The template "Q: {title}!" has the literals ("Q: ", "!") and the fields ("title",)."""

    literals: tuple[str, ...]
    fields: tuple[str, ...]

    def fill(self, values: list[str]) -> str:
        """Where every field is empty, so is the document: the literals alone are no text to learn from."""
        if not any(values):
            return ""
        return "".join(map(str.__add__, self.literals, [*values, ""]))


def parse_template(text: str) -> Template:
    """Uses Python's syntax for braces, but never `str.format`, which can reach attributes."""
    example = "Write field names in braces, as in '{title}\\n\\n{body}', and a brace itself as {{ or }}."
    literals = [""]
    fields = []
    try:
        text.encode()
        for literal, field, format_spec, conversion in string.Formatter().parse(text):
            literals[-1] += literal
            if field is None:
                continue
            if not field.strip() or format_spec or conversion or "[" in field:
                raise ValueError("only a field's name may stand in braces")
            fields.append(field)
            literals.append("")
    except ValueError as error:
        raise TokenmillError(f"--text_template cannot be used ({error}). {example}") from None
    if not fields:
        raise TokenmillError(f"--text_template names no field. {example}")
    return Template(tuple(literals), tuple(fields))
