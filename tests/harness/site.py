"""A web server on the host's loopback, which serves a directory and echoes what is posted."""

import http.server
import threading
from functools import partial


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        self.server.requests += 1


class Site(http.server.ThreadingHTTPServer):
    request_queue_size = 512
    requests = 0

    def __init__(self, host, root, tls=None):
        super().__init__((host, 0), partial(Handler, directory=root))
        self.root, self.url = root, f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        (root / "hello").write_text("hello\n")
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
