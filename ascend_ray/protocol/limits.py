"""What the ranks can hold."""

from msgspec import Struct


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
