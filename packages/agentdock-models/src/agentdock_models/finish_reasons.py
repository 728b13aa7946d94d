"""What each provider's word for the end of a reply means."""

from typing import Literal

from agentdock_contracts import FinishReason

_WORDS: dict[FinishReason | Literal["failed", "pending"], tuple[str, ...]] = {
    # A reply's calls run after these, and after nothing else.
    "stop": (
        *("stop", "end_turn", "stop_sequence", "completed", "complete", "eos", "eos_token"),
        *("tool_calls", "tool_call", "tool_use", "function_call"),
    ),
    "length": (
        *("length", "max_tokens", "max_output_tokens", "max_messages", "reasoning_deadline_exceeded"),
        *("model_length", "model_context_window_exceeded", "context_exceeded", "error_limit"),
    ),
    "content_filter": (
        *(
            "content_filter",
            "content_filtered",
            "refusal",
            "guardrail_intervened",
            "sensitive",
            "error_toxic",
        ),
        *("safety", "prohibited_content", "blocklist", "spii", "recitation", "language", "model_armor"),
        *(
            "image_safety",
            "image_prohibited_content",
            "image_recitation",
            "escalation",
            "pup_limited_disabled",
        ),
    ),
    "failed": (
        *("error", "failed", "abort", "cancelled", "network_error", "insufficient_system_resource"),
        *("timeout", "server_timeout", "schema_enforcement_failed", "missing_thought_signature"),
        # The model had more to say.
        *("incomplete", "steered", "pause_turn", "compaction", "continuation"),
        # A call was lost.
        *("malformed_function_call", "malformed_tool_use", "malformed_model_output", "malformed_response"),
        *("unexpected_tool_call", "too_many_tool_calls", "function_call_filter"),
    ),
    # Some servers put these where others put null.
    "pending": ("null", "finish_reason_unspecified"),
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words}


def meaning_of(reason: str) -> FinishReason | Literal["failed", "pending"]:
    """`other` for an unknown word. Gemini's compatible endpoint adds a detail after a colon."""
    return _MEANINGS.get(reason.lower().partition(":")[0], "other")
