"""From an engine to its ranks at every step, and back."""

from msgspec import Struct

from ascend_ray.protocol.outputs import TokenLogprobs
from ascend_ray.protocol.requests import Media, Sampling, TokenTable
from ascend_ray.protocol.transfer import Transfer, TransferResult


class GrammarCommands(Struct):
    table: TokenTable | None = None  # with the first
    compile: dict[str, str] = {}  # by id
    forget: list[str] = []


class Compiled(Struct, tag=True):
    """One rank has this grammar ready."""

    grammar_id: str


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
