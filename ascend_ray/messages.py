"""What the gateway, the engine and the ranks say to each other."""

import secrets
from typing import Literal

from msgspec import Struct, field

from ascend_ray.config.engine import EngineSettings
from ascend_ray.config.roles import TransferRules
from ascend_ray.errors import EngineError, UserError

MAX_ITEM_TOKENS = 16384  # of one image, video or sound

FinishReason = Literal["stop", "length", "error"]
Pooling = Literal["first", "last", "mean", "max", "all"]


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    secret: bytes  # our sockets are outside Ray's authentication

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class Sampling(Struct, kw_only=True, frozen=True):
    """Already checked by the gateway, with every default filled in."""

    max_tokens: int
    seed: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # includes the end-of-sequence tokens
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    pooling: Pooling | None = None  # nothing is drawn, and these of the prompt's hidden states are the answer
    label_tokens: tuple[int, ...] = ()  # or rather their logits for these tokens


class TokenLogprobs(Struct, array_like=True):
    """A token's log-probability under the model, before bias, penalties and temperature, and the likeliest tokens'."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]

    def ranked(self, token: int) -> list[tuple[int, float, int]]:
        """(id, log-probability, rank) of the scored `token`, then of the other likeliest ones."""
        top = zip(self.top_ids, self.top_logprobs, range(1, len(self.top_ids) + 1), strict=True)
        return [(token, self.logprob, self.rank), *(entry for entry in top if entry[0] != token)]


class Media(Struct):
    """An image, video or sound, as its encoder takes it. Its features replace runs of tokens that are equally long."""

    key: bytes  # a digest of all the rest but `starts`
    data: bytes  # uint8 patches, or a float32 spectrogram
    grid: tuple[int, ...]  # patches in time, height and width; or the spectrogram's bins and frames
    offsets: bytes  # int32 [3, tokens in a run]: rotary positions in time, height and width, from the run's start
    levels: list[tuple[float, float]] = []  # for each colour, the factor and the addend that normalise it
    starts: list[int] = []


class TokenTable(Struct):
    """What a grammar must know of a tokenizer."""

    tokens: list[bytes]
    special_ids: list[int]  # which match no text
    eos_ids: list[int]


class Grammar(Struct, frozen=True):
    text: str  # in llguidance's JSON form, already checked
    is_quick: bool = False  # a rank can compile it within a step


class GrammarCommands(Struct):
    table: TokenTable | None = None  # with the first
    compile: dict[str, str] = {}  # by id
    forget: list[str] = []


class Compiled(Struct, tag=True):
    """One rank has this grammar ready."""

    grammar_id: str


# Between the pools


class Transfer(Struct):
    """The cache of a sequence, from `first_token` up to its last token, which the decoder runs itself."""

    transfer_id: str
    first_token: int
    kv_endpoints: list[Endpoint] = []  # of the decoder's ranks; empty on the decoder


class CacheShard(Struct):
    """A rank's part of one cache. A unit is what ranks divide: a head, or a channel."""

    name: str
    is_paged: bool
    width: int  # numbers in a unit, for each token if it is paged
    units: list[tuple[int, int]]  # ranges of the whole model's, in the order in which the rank keeps them


class TransferResult(Struct, tag=True):
    """How a transfer ended, on one rank or on all."""

    transfer_id: str
    problem: str | None = None
    bytes: int = 0
    seconds: float = 0.0
    transport: str = ""


# Gateway to engine


class SequenceRequest(Struct, omit_defaults=True):
    id: str
    prompt: list[int]
    sampling: Sampling
    choice: int = 0  # tells apart the samples of one seed
    cache_salt: str = ""
    request_id: str = ""  # only if requests are logged
    generated: list[int] = []  # this and the next: what another replica has already delivered
    prompt_scores: int = 0
    dp_rank: int = 0
    may_import: bool = False  # a prefill replica can be asked for the cache
    export: Transfer | None = None  # only compute the cache, and send it
    grammar: Grammar | None = None
    audio: bytes = b""  # float32 [mel bins, frames]
    media: list[Media] = []


class Subscribe(Struct, tag=True):
    """The answer to an EngineInfo. What a gateway sent before it was meant for an earlier engine, and is dropped."""

    engine: str
    wants_prefixes: bool = False


class Submit(Struct, tag=True):
    sequences: list[SequenceRequest]
    table: TokenTable | None = None  # along with a gateway's first grammar


class Abort(Struct, tag=True):
    ids: list[str]


class Recall(Struct, tag=True):
    """Give back up to `count` of this gateway's sequences that have not started."""

    dp_rank: int
    count: int


class Renew(Struct, tag=True):
    """The senders of these transfers are alive, so go on holding their pages."""

    transfer_ids: list[str]


class Handover(Struct, tag=True):
    """The sender has finished or, with a `problem`, never will."""

    transfer_id: str
    problem: str | None = None


class Resize(Struct, tag=True):
    dp_size: int


EngineCommand = Subscribe | Submit | Abort | Recall | Renew | Handover


class Launch(Struct, tag=True):
    settings: EngineSettings
    folder: str
    dp_size: int = 1  # DP ranks in this one engine
    ranks_on_host: int = 1  # of all replicas together, at their most
    free_bytes: int | None = None  # on the host before any rank began to load; by default, what is free now
    name: str = field(default_factory=lambda: secrets.token_hex(8))  # the same for all replicas
    revision: str | None = None  # what `folder` holds, if it came from a hub
    npu: int | None = None  # this and the address: of one rank, as Ray placed it
    address: str | None = None
    transfer: TransferRules | None = None  # in a prefill or decode pool


# Engine to gateway


class Limits(Struct, frozen=True):
    """What a rank can hold, and so what the scheduler may ask of it."""

    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    num_pages: int  # numbered from 1; padding rows read page 0
    page_size: int
    max_query_len: int = 1  # most tokens that one step can give a sequence
    num_snapshots: int | None = None  # copies of recurrent state, numbered from 1; None if the model has no state
    draft_rows: int = 0  # the most tokens in a step that verifies drafts
    whole_prompts: bool = False  # a prompt is neither cut into chunks nor shared with others

    @property
    def max_rows(self) -> int:
        return max(self.max_sequences, self.draft_rows)

    @property
    def state_slots(self) -> int:
        """One for padding, one for each request, one for each snapshot, and one for each draft."""
        return 1 + self.max_sequences + (self.num_snapshots or 0) + self.draft_rows

    @property
    def draft_lengths(self) -> list[int]:
        """Recurrent state needs graphs for each depth, and so gets only a few."""
        most = self.max_query_len - 1
        return [
            num_draft_tokens
            for num_draft_tokens in range(1, most + 1)
            if self.num_snapshots is None or num_draft_tokens in (1, -(-most // 2), most)
        ]


class Place(Struct, frozen=True):
    """Where a rank runs."""

    node: str  # empty for a rank inside its engine's process
    address: str
    device: str
    pid: int
    npu: int | None = None  # the one that Ray has assigned

    def __str__(self) -> str:
        return f"node {self.address}, {self.device}, pid {self.pid}"


class EngineInfo(Struct, tag=True):
    limits: Limits
    vocab_size: int
    device: str
    backend: str
    dtype: str
    graph_sizes: list[int]
    weight_bytes: int
    cache_bytes: int
    state_bytes: int  # of the running sequences' recurrent states and their snapshots
    phase_seconds: dict[str, float]
    notices: list[str]
    comms: list[str] = []
    ranks: list[Place] = []
    kv_endpoints: list[Endpoint] = []  # where each rank of a decode replica takes caches in
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    dp_size: int = 1
    fallbacks: dict[str, str] = {}  # fused operators that failed the self-check, and how
    has_own_memory: bool = False  # the device's memory is apart from its host's


class Admission(Struct, array_like=True):
    cached_tokens: int
    queue_seconds: float
    imported: bool = False  # the prompt was read, and scored, by a prefill replica


class SequenceOutput(Struct, array_like=True):
    """What one step gave one sequence."""

    id: str
    token_ids: list[int]
    scores: list[TokenLogprobs] | None = None
    prompt_scores: list[TokenLogprobs] | None = None  # the next of prompt tokens 1, 2, ...
    admission: Admission | None = None  # on the first update only
    finish_reason: FinishReason | None = None
    pooled: bytes | None = None  # float32


class EngineStats(Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    queued_tokens: int = 0  # of prompts, still to be read
    # The rest count from the previous frame, and go to only one of the gateways.
    step_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    expert_load: list[int] = []
    transfers: list[TransferResult] = []
    drafts: int = 0
    draft_tokens: int = 0
    accepted: list[int] = []  # by place in the draft
    step_seconds: float = 0.0
    host_seconds: float = 0.0


class EngineOutputs(Struct, tag=True, omit_defaults=True):
    """Sent after every step, for all of one gateway's streams."""

    sequences: list[SequenceOutput]
    stats: EngineStats
    dp_rank: int = 0
    received: int = 0  # this gateway's sequences, since the previous frame
    admitted: list[str] = []  # sent before their first step, in case it is the engine's last
    returned: list[str] = []
    kv_loads: dict[str, Transfer] = {}  # by sequence: the ranks are ready for its cache
    prefixes: dict[int, bool] = {}  # keys that the prefix cache has gained or lost


class Notice(Struct, tag=True):
    state: Literal["ready", "resizing", "draining"]
    problem: "Failure | None" = None  # with "ready": why a resize failed


class Failure(Struct, tag=True):
    """The engine could not start, or has stopped."""

    message: str
    user_error: bool = False
    restarting: bool = False  # an EngineInfo or another Failure will follow
    planned: bool = False  # no request is to blame

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, UserError | EngineError):
            return cls(str(error), user_error=isinstance(error, UserError))
        return cls(". ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]))

    def as_error(self) -> Exception:
        return UserError(self.message) if self.user_error else EngineError(self.message)


class LogLine(Struct, tag=True):
    """From a replica or a rank, which has no terminal."""

    level: int
    message: str
    request_id: str


EngineEvent = EngineInfo | EngineOutputs | Notice | Failure


# Engine to rank, and back

RankEvent = TransferResult | Compiled  # what a rank says between steps


class NewRequest(Struct):
    """A sequence begins to run. From then on the rank keeps its tokens, its true length and its pages."""

    req_index: int
    token_ids: list[int]  # the prompt, and what was generated before a preemption
    prompt_len: int
    cached_len: int
    scored_len: int  # prompt tokens that need no log-probability, or have had theirs
    sampling: Sampling
    choice: int
    snapshot: int | None = None  # holds the recurrent state after `cached_len` tokens
    transfer: Transfer | None = None
    grammar: str = ""  # its id
    audio: bytes = b""
    media: list[Media] = []


class Step(Struct, tag=True):
    """Row i runs the next `counts[i]` tokens of the sequence in `req_indices[i]`."""

    req_indices: list[int]
    counts: list[int]
    new_requests: list[NewRequest]
    new_pages: dict[int, list[int]]  # by request index
    snapshots: dict[int, int] = {}  # by request index: where to copy its recurrent state after the step, in this order
    pp_tokens: dict[int, int] = {}  # by request index: its latest token, for pipeline stages that did not sample it
    dp_tokens: int = 0  # the most tokens that any DP rank has in this step
    dp_prefills: bool = False
    reads_media: bool = False  # a row is of a prompt with media, so no graph can run the step
    num_draft_tokens: int = 0  # every row is a decode, with pages for this many drafts
    due_snapshots: list[
        tuple[int, int, int]
    ] = []  # request index, length and slot: copy the state once it is that long
    closed: list[str] = []  # transfer ids whose pages and state must not be touched from this step on
    grammars: GrammarCommands | None = None

    @classmethod
    def empty(cls) -> "Step":
        return cls([], [], [], {})


class StepResult(Struct):
    token_ids: list[list[int]]  # for each row, 0 to max_query_len tokens
    scores: dict[int, list[TokenLogprobs]] = {}  # this and the rest: by row
    prompt_scores: dict[int, list[TokenLogprobs]] = {}
    pooled: dict[int, bytes] = {}
    not_finite: set[int] = set()
    num_draft_tokens: int = 0  # of the drafts that were verified
    drafted: list[int] = []  # the rows that had one
    device_seconds: float = 0.0  # that the rank has spent in kernels, or waiting for its card, since its last result
