"""Request bodies: OpenAI's fields, and the ones that vLLM adds."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, StrictInt, model_validator


def _stop_at_first_error(schema: Any) -> None:
    """Or a list of a million wrong items would cost a million errors."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _stop_at_first_error(inner)


class Body(BaseModel):
    """A null stands for the default. Unknown fields are kept, so that they can be warned about."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _stop_at_first_error(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class ModelBody(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Body):
    """Passed to SamplingParams under the same names. What is left out comes from generation_config.json."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None


class JsonSchemaFormat(Body):
    """The schema is always enforced, with or without `strict`."""

    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = True


class GrammarFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class GenerationRequest(GrammarFields, SamplingFields, ModelBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="Keep only this many tokens from the prompt's end; -1 keeps as many as fit."
    )
    cache_salt: Annotated[str, Field(max_length=1024)] = Field(
        "", description="Only requests with the same salt share the prefix cache."
    )
    user: str | None = Field(None, description="Accepted for OpenAI's clients; it identifies nobody here.")

    # Fields that would change the answer, so they cannot be ignored, with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "structural_tag": (),
        "best_of": (1,),
        "use_beam_search": (False,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "logits_processors": ([],),
        "suffix": ("",),
        "prompt_embeds": (),
        "chat_template": (),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
    }


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True


class Message(Body):
    """Further fields, such as `name` and `tool_call_id`, reach the chat template as they are."""

    role: str
    content: str | list[dict[str, Any] | str] | None = None
    tool_calls: list[dict[str, Any]] | None = None


def plain_messages(messages: list[Message]) -> list[dict[str, Any]]:
    """`dict(message)` is ten times slower, and would hold up other streams."""
    return [message.__dict__ | (message.model_extra or {}) for message in messages]


class ChatFields(Body):
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatRequest(ChatFields, GenerationRequest):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, description="Reaches the chat template; `none` turns thinking off.")
    add_special_tokens: bool = False


class TokenizeRequest(ChatFields, ModelBody):
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = Field(None, description="By default true for a prompt and false for messages.")
    return_token_strs: bool = False


class DetokenizeRequest(ModelBody):
    tokens: list[StrictInt]


class ScaleRequest(ModelBody):
    new_data_parallel_size: StrictInt = Field(ge=1, le=1024)
    drain_timeout: StrictInt = Field(120, ge=1, description="Always met: streams are moved, and not waited for.")
