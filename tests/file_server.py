"""A folder over HTTP on the loopback, with ranges. It counts the bytes that it sends, and can be made to fail."""

import contextlib
import functools
import http.server
import os
import re
import threading


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.send_error(503) if self.server.fails() else super().do_HEAD()

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if self.server.fails():
            return self.send_error(503)
        if wanted is None or not self.server.has_ranges:
            return super().do_GET()
        start, last = map(int, wanted.groups())
        with open(self.translate_path(self.path), "rb") as file:  # noqa: PTH123
            content = os.pread(file.fileno(), last + 1 - start, start)
        self.server.sent.append(len(content))
        self.send_response(206)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size, has_ranges = 256, True

    def fails(self):
        return False


@contextlib.contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=folder)) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
