"""A small OpenAI-compatible server on loopback, whose replies a test scripts."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refusal(Exception):
    """Raised by a reply function: an HTTP status and a message."""


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def chunk(body, text, finish_reason=None, **delta):
    content = {"delta": {"content": text} | delta} if "messages" in body else {"text": text}
    return event({"id": "1", "choices": [{"index": 0, "finish_reason": finish_reason} | content], "usage": None})


def reply(body, pieces=("Hello", "", " there")):
    """Counts a word as a token and claims `max_tokens` of output, however many chunks it sends."""
    prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    events = [chunk(body, "", role="assistant")] if "messages" in body else []
    events += [*(chunk(body, piece) for piece in pieces), chunk(body, "", "length")]
    if body.get("stream_options", {}).get("include_usage"):
        prompt_tokens = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": body["max_tokens"]}
        events.append(event({"choices": [], "usage": usage}))
    return [*events, b"data: [DONE]\n\n"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer("application/json", lambda: [b'{"data": [{"id": "first"}, {"id": "second"}]}'], "models")

    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        if self.path.endswith("_profile"):
            return self._answer("text/plain", list, None)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if texts := body.get("input") or body.get("documents"):
            usage = json.dumps({"usage": {"total_tokens": sum(len(text.split()) for text in texts)}}).encode()
            return self._answer("application/json", lambda: [usage], "embeddings" if "input" in body else "rerank")
        route = "chat/completions" if "messages" in body else "completions"
        return self._answer("text/event-stream", lambda: self.server.reply(body), route)

    def _answer(self, content_type, produce, route):
        try:
            self.server.absent_for -= 1
            if self.server.absent_for >= 0 or (route and self.path != f"/v1/{route}"):
                raise Refusal(404, "No such route")
            if self.server.api_key and self.headers["Authorization"] != f"Bearer {self.server.api_key}":
                raise Refusal(401, f"Wrong key: {self.headers['Authorization']}")
            status, parts = 200, produce()
        except Refusal as refusal:
            status, message = refusal.args
            content_type, parts = "application/json", [json.dumps({"error": {"message": message}}).encode()]
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            for part in parts:
                self.wfile.write(part)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_server(reply=reply, api_key=None, absent_for=0):
    """Its first `absent_for` requests find no route."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.api_key, server.bodies, server.requests = reply, api_key, [], []
        server.absent_for = absent_for
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def dead_url():
    """A port that is ours, so nothing else can answer on it, and that does not listen."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"
