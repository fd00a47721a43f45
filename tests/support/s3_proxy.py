"""moto's S3 server on loopback, behind a proxy that is slow and unreliable, and counts what passes through it."""

import http.client
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET, REGION = "AKIDEXAMPLEKEY7", "hush/hush+EXAMPLEsecret9", "us-east-1"


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self.moto.start()
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket("data", REGION)
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.reset()
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(self.serve_forever, 0.05)

    def reset(self, delay=0.03, faults=0.04):
        """`faults` is the share of requests that fail, half by a 503 and half by a cut connection."""
        self.delay, self.faults, self.random = delay, faults, random.Random(0)
        self.refuse = lambda method, path: None  # or a status
        self.counts = Counter()

    def put(self, key, data):
        self.backend.put_object("data", key, data)

    def upload(self, folder, prefix):
        """Returns the size of the files."""
        files = [path for path in folder.rglob("*") if path.is_file()]
        for path in files:
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return sum(path.stat().st_size for path in files)

    def close(self):
        self.shutdown()
        self._thread.shutdown()
        self.server_close()
        self.moto.stop()
        self.backend.reset()

    def handle_error(self, request, client_address):
        """Clients hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        with proxy.lock:
            counts, draw = proxy.counts, proxy.random.random()
            counts[self.command] += 1
            counts["waiting"] += 1
            counts["most at once"] = max(counts["most at once"], counts["waiting"])
        time.sleep(proxy.delay)
        with proxy.lock:
            counts["waiting"] -= 1
        if status := proxy.refuse(self.command, self.path) or (503 if draw < proxy.faults / 2 else None):
            counts["refused"] += 1
            # Real stores quote the key in some errors.
            # pyarrow parses the whole of its download buffer, so the zero keeps it from reading on into stale bytes.
            code = "SlowDown" if status == 503 else "AccessDenied"
            body = f"<Error><Code>{code}</Code><Message>not for {KEY}</Message></Error>\0".encode()
            return self._answer(status, [("Content-Length", str(len(body)))], body)
        upstream = http.client.HTTPConnection(*proxy.moto.get_host_and_port())
        upstream.request(self.command, self.path, headers=dict(self.headers))
        response = upstream.getresponse()
        body = response.read()
        upstream.close()
        if draw < proxy.faults:
            counts["cut"] += 1
            body, self.close_connection = body[: len(body) // 2], True
            if not body:
                return None
        with proxy.lock:
            counts["bytes"] += len(body)
        return self._answer(response.status, response.getheaders(), body)

    do_HEAD = do_GET

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
