"""A real provider's client, against a server of the test's own that speaks OpenAI's protocol."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic_ai import Agent, models
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import dbos_django as dbos
from dbos_django.contrib.pydantic_ai import DjangoDurability
from dbos_django.models import StepAttempt
from tests.support.common import result


class Completions(BaseHTTPRequestHandler):
    """It refuses the first request, and streams an answer to the others."""

    protocol_version = "HTTP/1.1"
    has_refused = False

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        choices = [
            {"index": 0, "delta": {"content": text}, "finish_reason": reason}
            for text, reason in [("Hel", None), ("lo", "stop")]
        ]
        events = [json.dumps(chunk | {"choices": [choice]}) for choice in choices]
        body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()
        if not Completions.has_refused:
            Completions.has_refused, body = True, b'{"error": {"message": "Slow down."}}'
            self.send_response(429)
            self.send_header("retry-after-ms", "123")
        else:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


def test_a_providers_client_streams_and_its_retry_after_is_honoured(start_worker, monkeypatch):
    monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        client = AsyncOpenAI(
            base_url=f"http://127.0.0.1:{server.server_port}",
            api_key="none",
            max_retries=0,
            http_client=DefaultAsyncHttpxClient(trust_env=False),
        )
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, name="real", capabilities=[DjangoDurability(stream="answer")])

        @dbos.workflow
        async def twice():
            return [(await agent.run("Go.", timeout=60)).output for _ in range(2)]

        start_worker()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        handle = twice.start()
        try:
            assert result(handle) == ["Hello", "Hello"]
        finally:
            server.shutdown()
    assert list(dbos.read_stream(handle.id, "answer")) == ["Hel", "lo"] * 2
    refused = StepAttempt.objects.get(attempt=1)
    assert refused.due_at_epoch_ms - refused.completed_at_epoch_ms == 123
