"""Run the command line in this process, and serve HTTP on the loopback."""

import io
import json
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mmhandlers.cli.main import main


def command(*arguments):
    """The exit status, and all that was printed."""
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        status = main([str(argument) for argument in arguments])
    return status, printed.getvalue()


@contextmanager
def serving(respond):
    """`respond(method, path, headers, body)` gives a status, bytes or JSON, and optionally headers."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *headers = respond(self.command, self.path, self.headers, body)
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            kind = "application/octet-stream" if isinstance(reply, bytes) else "application/json"
            self.send_response(status)
            for name, value in {
                "Content-Type": kind,
                "Content-Length": len(content),
                **dict(*headers),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = do_PUT = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
