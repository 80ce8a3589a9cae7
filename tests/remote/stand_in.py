"""A loopback server that speaks the part of vLLM's protocol that we use, and says what it is told to."""

import base64
import io
import json
import select
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 60
PROMPT_TOKENS = 77
STALL = object()  # in a script: send nothing more, and wait for the client to hang up


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def pieces(texts, reason="stop"):
    for count, text in enumerate(texts, start=1):
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": count}
        yield event({"choices": [{"delta": {"content": text}, "finish_reason": None}], "usage": usage})
    if reason:
        yield event({"choices": [{"delta": {}, "finish_reason": reason}]})
        yield b"data: [DONE]\n\n"


def says(*texts, reason="stop"):
    return lambda _: (200, pieces(texts, reason))


def refuses(status, message="", **more):
    return lambda _: (status, [json.dumps({"error": {"message": message, **more}}).encode()])


def media_in(body):
    parts = [part for turn in body["messages"] for part in turn["content"] if part["type"] != "text"]
    urls = [part[part["type"]]["url"] for part in parts]
    assert all(url.startswith("data:") for url in urls)
    return [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.reply("/v1/models", 200, [json.dumps({"data": self.server.cards}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.reply("/v1/chat/completions", *self.server.script(body))

    def reply(self, route, status, steps):
        self.server.authorization = self.headers["Authorization"]
        self.close_connection = True
        hung_up = self.server.hung_up
        with suppress(OSError):
            self.send_response(status if self.path == route else 404)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for step in steps:
                if step is STALL:
                    if select.select([self.connection], [], [], PATIENCE)[0]:
                        hung_up.set()
                    return
                for half in (step[: len(step) // 2], step[len(step) // 2 :]):  # chunks are not events
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(half), half))
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 128

    def reset(self):
        self.cards = [{"id": "served"}]
        self.script = says("Hi")
        self.bodies = []
        self.hung_up = threading.Event()


@contextmanager
def stand_in():
    with StandIn(("127.0.0.1", 0), Handler) as server:
        server.reset()
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
