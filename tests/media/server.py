"""A loopback HTTP server whose replies are scripted byte by byte."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def reply(body=b"", status=200, **headers):
    headers = {"Content_Length": len(body), **headers}
    lines = "".join(f"{name.replace('_', '-')}: {v}\r\n" for name, v in headers.items() if v is not None)
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            head = b"".join(
                iter(lambda: self.rfile.readline().replace(b"\r", b"").lstrip(b"\n"), b"")
            ).decode()
            self.server.requests.append(head)
            script = self.server.routes[head.split()[1].split("?")[0]]
            for step in script if isinstance(script, list) else [script]:  # bytes to send, or seconds to wait
                self.wfile.write(step) if isinstance(step, bytes) else time.sleep(step)


@contextmanager
def serve(routes, tls=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.daemon_threads, server.routes, server.requests = True, routes, []
        server.port = server.server_address[1]
        server.host = f"127.0.0.1:{server.port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
