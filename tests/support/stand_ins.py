"""Servers on loopback that answer as a web server, Google Cloud Storage, Azure and the Hugging Face Hub do."""

import gzip
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def digest(data):
    return hashlib.sha1(data).hexdigest()


def children(files, folder):
    """The names right in a folder, with a last slash on those of folders."""
    return sorted({"".join(name[len(folder) :].partition("/")[:2]) for name in files if name.startswith(folder)})


def listed(files, query):
    """What an object store lists for a prefix, with or without a delimiter."""
    prefix = query.get("prefix", "")
    if query.get("delimiter"):
        return [prefix + name for name in children(files, prefix)]
    return [name for name in sorted(files) if name.startswith(prefix)]


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.files, self.requests, self.sent = {}, [], []  # sent: the size of each part of a file
        self.ranges, self.refuse = True, lambda: None
        self.gzipped = set()  # the files that have Content-Encoding: gzip
        self.commits, self.storage = {}, None  # the Hub's, with the newest last, and the server that it redirects to
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up in the middle of an answer."""

    def commit(self, files):
        self.commits[commit := digest(repr(files).encode())] = files
        self.storage.files |= {digest(data): data for data in files.values()}
        return commit


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.path, self.headers))
        if status := self.server.refuse():
            self.answer(status)
        else:
            self.serve(unquote(url.path)[1:], dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def file(self, data, headers=(), ranges=True):
        headers, status = {"ETag": f'"{digest(data[:1000])}"', "Last-Modified": DATE, **dict(headers)}, 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range") or self.headers.get("x-ms-range", ""))
        if wanted and ranges and self.server.ranges:
            start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            if start >= len(data):
                return self.answer(416, headers={"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, data[start:stop]
        self.server.sent.append(len(data) * (self.command == "GET"))
        return self.answer(status, data, headers)


class Web(Handler):
    def serve(self, path, query):
        files = self.server.files
        if path in files:
            self.file(files[path])
        elif children(files, path + "/"):
            self.answer(301, headers={"Location": f"/{quote(path)}/"})
        elif path.endswith("/") and (names := children(files, path)):
            page = "".join(f'<a href="{link}">x</a>' for link in ["../", "?C=N", *map(quote, names)])
            self.answer(200, page.encode(), {"Content-Type": "text/html"})
        else:
            self.answer(404)


class Google(Handler):
    """The calls of the JSON API that reading needs, for the bucket `data`."""

    def serve(self, path, query):
        files, key = self.server.files, path.partition("/o/")[2]
        if path.endswith("/o"):
            names = listed(files, query)
            items = [self.about(name) for name in names if name in files]
            self.answer(200, {"items": items, "prefixes": [name for name in names if name not in files]})
        elif key not in files or query.get("generation") not in (None, self.about(key)["generation"]):
            self.answer(404, {})
        elif query.get("alt") != "media":
            self.answer(200, self.about(key))
        elif key not in self.server.gzipped:
            self.file(files[key])
        elif "gzip" in self.headers.get("Accept-Encoding", "") and self.server.ranges:
            self.file(files[key], {"Content-Encoding": "gzip"})
        else:
            self.file(gzip.decompress(files[key]), ranges=False)

    def about(self, key):
        data = self.server.files[key]
        about = {"bucket": "data", "name": key, "size": str(len(data)), "updated": "2024-01-01T00:00:00.123Z"}
        about["generation"] = str(int(digest(data[:1000])[:8], 16))
        return about | ({"contentEncoding": "gzip"} if key in self.server.gzipped else {})


class Azure(Handler):
    """The Blob service, for the container `data` of the account `account`."""

    def serve(self, path, query):
        files, key = self.server.files, path.removeprefix("account/data/")
        if query.get("comp") == "list":
            prefix = query.get("prefix", "")
            blobs = "".join(map(self.entry, listed(files, query)))
            top = f'<EnumerationResults ContainerName="data"><Prefix>{prefix}</Prefix><Delimiter>/</Delimiter>'
            page = f"{top}<Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
            self.answer(200, page.encode(), {"Content-Type": "application/xml"})
        elif key in files:
            self.file(files[key], {"x-ms-blob-type": "BlockBlob"})
        else:
            self.answer(404, headers={"x-ms-error-code": "BlobNotFound"})

    def entry(self, name):
        if name.endswith("/"):
            return f"<BlobPrefix><Name>{name}</Name></BlobPrefix>"
        about = f"<Last-Modified>{DATE}</Last-Modified><Content-Length>{len(self.server.files[name])}</Content-Length>"
        return f"<Blob><Name>{name}</Name><Properties>{about}<BlobType>BlockBlob</BlobType></Properties></Blob>"


class Hub(Handler):
    """The dataset `owner/name`. As on the Hub, a file is a redirect to another host."""

    def serve(self, path, query):
        commits = self.server.commits
        asked = re.fullmatch(r"(?:api/)?datasets/owner/name(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not asked:
            return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        call, revision, within = asked.groups()
        commit = list(commits)[-1] if revision in (None, "main") else revision
        if commit not in commits:
            return self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files, folder = commits[commit], within and within + "/"
        if call in (None, "revision"):
            return self.answer(200, {"id": "owner/name", "sha": commit})
        if call == "resolve" and within in files:
            return self.answer(302, headers={"Location": f"{self.server.storage.url}/{digest(files[within])}?sig=1"})
        if call == "tree" and children(files, folder):
            return self.answer(200, list(self.tree(files, folder, query.get("recursive", "").lower() == "true")))
        return self.answer(404, {}, {"X-Error-Code": "EntryNotFound"})

    def tree(self, files, folder, recursive):
        for path in (folder + name for name in children(files, folder)):
            if path in files:
                yield {"type": "file", "path": path, "size": len(files[path]), "oid": digest(files[path])}
            else:
                yield {"type": "directory", "path": path[:-1], "oid": "0" * 40}
                yield from self.tree(files, path, True) if recursive else ()
