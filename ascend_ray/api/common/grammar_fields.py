"""The grammar that a request demands, in any of the fields that can carry one."""

from typing import Any

from ascend_ray.api import schemas
from ascend_ray.errors import RequestError
from ascend_ray.gateway.grammars.builder import GrammarSpec, grammar_spec_of
from ascend_ray.gateway.requests.params import StructuredOutputsParams


def read_grammar_spec(body: schemas.GrammarFields) -> GrammarSpec | None:
    given: dict[str, dict[str, Any]] = {
        f"guided_{kind}": {kind: value}
        for kind in ("json", "regex", "choice", "grammar")
        if (value := getattr(body, f"guided_{kind}")) is not None
    }
    if own := body.structured_outputs:
        fields = own.model_dump(
            by_alias=True, exclude={"disable_any_whitespace", *(own.model_extra or ())}, exclude_none=True
        )
        given["structured_outputs"] = (
            fields if own.disable_any_whitespace else {"whitespace_pattern": r"[ \t\r\n]+"} | fields
        )
    if (wanted := body.response_format) and wanted.type == "json_object":
        given["response_format"] = {"json_object": True}
    elif wanted and wanted.type == "json_schema":
        if not wanted.json_schema:
            raise RequestError("response_format of type json_schema needs json_schema", "response_format")
        given["response_format"] = {"json": wanted.json_schema.json_schema}
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}", [*given][-1])
    for param, fields in given.items():
        fields.setdefault("whitespace_pattern", body.guided_whitespace_pattern)
        return grammar_spec_of(StructuredOutputsParams(**fields), param)
    return None
