"""A server that prints its port. It needs a process of its own, as pyarrow holds the GIL for some requests to it."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class GoogleStandIn(BaseHTTPRequestHandler):
    """The three calls of Google's JSON API that reading needs, for the one object set/a."""

    def do_GET(self):
        url, data = urlsplit(self.path), b"one\ntwo\n"
        query, stamp = parse_qs(url.query), "2024-01-01T00:00:00.123Z"
        item = {"bucket": "data", "name": "set/a", "size": "8", "generation": "1", "updated": stamp}
        status, headers, body = 404, {}, b"{}"
        if url.path.endswith("/o"):
            status, body = 200, json.dumps({"items": [item] * "set/a".startswith(query["prefix"][0])}).encode()
        elif query.get("alt") == ["media"]:
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            status, headers, body = 206, {"Content-Range": f"bytes {start}-7/8"}, data[start:]
        elif unquote(url.path).endswith("/o/set/a"):
            status, body = 200, json.dumps(item).encode()
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), GoogleStandIn)
    print(server.server_port, flush=True)
    server.serve_forever()
