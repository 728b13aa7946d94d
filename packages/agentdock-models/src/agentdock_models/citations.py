"""Reads each provider's description of a source."""

from collections.abc import Iterator, Mapping

from agentdock_contracts import CitationPart, Json, clean_text

from .values import as_count


def citation(source: Mapping[str, Json], *, offset: int = 0) -> CitationPart:
    """A source as OpenAI, OpenRouter or Anthropic describes it, in a text part that begins at `offset`."""

    def text(*keys: str) -> str | None:
        return next((clean_text(source[key]) for key in keys if isinstance(source.get(key), str)), None)

    def count(key: str, plus: int = 0) -> int | None:
        return None if (value := as_count(source.get(key))) is None else value + plus

    return CitationPart(
        url=text("url", "source", "uri"),
        title=text("title", "document_title", "filename"),
        cited_text=text("cited_text", "content", "text"),
        start_index=count("start_index", offset),
        end_index=count("end_index", offset),
        first_page=count("start_page_number"),
        last_page=count("end_page_number", -1),  # Anthropic names the first page that isn't cited.
        source_start_index=count("start_char_index"),
        source_end_index=count("end_char_index"),
    )


def block_citations(sources: list[Json], span: tuple[int, int]) -> Iterator[CitationPart]:
    """Claude cites for a whole block of text, which lies at `span`."""
    for source in sources:
        yield citation({**source, "start_index": span[0], "end_index": span[1]})


def grounding_citations(grounding: Mapping[str, Json], text: str) -> Iterator[CitationPart]:
    """Gemini's sources for `text`. It counts bytes within one of its parts, so each passage is looked up."""
    chunks = grounding.get("grounding_chunks") or []
    for support in grounding.get("grounding_supports") or ():
        passage = (support.get("segment") or {}).get("text") or ""
        start = text.find(passage) if passage else -1
        span = {"start_index": start, "end_index": start + len(passage)} if start >= 0 else {}
        for index in support.get("grounding_chunk_indices") or ():
            chunk = chunks[index] if index < len(chunks) else {}
            if source := next((each for each in chunk.values() if isinstance(each, dict)), None):
                yield citation({**source, **span})
