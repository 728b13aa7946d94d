"""Which failures are about what the request holds."""

import pytest

from agentdock_models import ModelError, ScriptedModel
from support.provider import WIRES, HttpError
from support.provider.asking import failure

REFUSED = [
    (400, "Nobody has seen these words before."),
    (403, "Nobody has seen these words before."),
    (403, "This model requires moderation. Your input was flagged for harassment. Key: sk-1"),
    (403, "You do not have permission to access the File abc or it may not exist."),
    (404, "No endpoints found that support image input"),
    (413, "Request Entity Too Large"),
    (422, "Unprocessable"),
    (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 90000."),
    (451, "Unavailable for legal reasons"),
    (500, "The prompt triggered the content management policy."),
    (500, "prompt is too long"),
]
NOT_REFUSED = [
    (400, "API key not valid. Please pass a valid API key."),
    (400, "Your credit balance is too low to access the API."),
    (400, "acme/best is not a valid model ID"),
    (400, "Your request exceeds the service quota"),
    (401, "Who are you?"),
    (402, "Pay up"),
    (403, "Project `p` does not have access to model `m`"),
    (404, "Nothing here"),
    (405, "Method Not Allowed"),
    (408, "Too slow"),
    (429, "Slow down"),
    (500, "Oops"),
    (503, "The moderation service is unavailable"),
]


@pytest.mark.parametrize("wire", WIRES)
async def test_an_error_has_its_status_and_says_whether_the_request_was_refused(provider, wire):
    model = provider.model(wire=wire, max_retries=0)
    for status, words in REFUSED + NOT_REFUSED:
        provider.queue(HttpError(status, words, body={"error": {"message": words}}))
        error = await failure(model)
        assert (error.status, error.refused) == (status, (status, words) in REFUSED), words


async def test_a_prompt_that_an_error_quotes_does_not_decide_its_kind(provider):
    provider.queue(HttpError(400, body={"detail": [{"msg": "Bad", "input": "My invalid API key"}]}))
    assert (await failure(provider.model())).refused


@pytest.mark.parametrize(
    ("code", "refused"),
    [("model_request_invalid", True), ("agent_context_capacity", True), ("model_unavailable", False)],
)
async def test_the_code_of_a_scripted_error_says_whether_it_is_a_refusal(code, refused):
    error = await failure(ScriptedModel([ModelError("No.", code=code)]))
    assert (error.status, error.refused) == (None, refused)
