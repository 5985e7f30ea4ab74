"""Requests whose drafts come from the test, so that it decides how much of each is accepted."""

from collections import defaultdict

from checkpoints import VOCAB
from moiety import _core
from moiety.engine import client

OFF = {"num_speculative_tokens": 0}
ANY_TOKEN = b"\xff" * -(-VOCAB // 8)


def fixed(tokens, **more):
    """The settings with which every proposed token is checked."""
    return {"num_speculative_tokens": tokens, "adaptive": False, **more}


def spoiled(tokens, place):
    """The tokens, of which the one at `place` is made wrong, if there is one."""
    return [(token + (i == place)) % VOCAB for i, token in enumerate(tokens)]


def outputs(llm, streams, propose, draft_logits=False):
    """Yields (stream, output). `propose(stream, tokens so far)` gives each draft."""
    requests = []
    for prompt, params in streams:
        request = _core.Request(prompt["prompt_token_ids"], params.per_sample()[0])
        request.allow(ANY_TOKEN)
        request.draft_logits = draft_logits
        requests.append(request)
    ids, tokens = llm.engine.submit(requests), defaultdict(list)
    with client.Requests(llm.engine, ids) as running:
        for output in running:
            stream = ids.index(output.id)
            tokens[stream] += output.token_ids
            if not output.finish_reason:
                draft = propose(stream, tokens[stream])
                llm.engine.allow(output.id, ANY_TOKEN, draft, [ANY_TOKEN] * len(draft))
            yield stream, output


def answers(llm, streams, propose=lambda *_: []):
    """Each stream's tokens, logprobs and finish reason."""
    results = [([], [], []) for _ in streams]
    for stream, output in outputs(llm, streams, propose):
        tokens, logprobs, reasons = results[stream]
        tokens += output.token_ids
        logprobs += [[(each.token, each.logprob, each.rank) for each in row] for row in output.logprobs]
        reasons += [output.finish_reason] if output.finish_reason else []
    return results
