"""A stand-in for the Hugging Face Hub on loopback, with the requests that downloads and uploads make."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_token_of_the_mock_hub", "me"


@dataclass
class Repository:
    #: Each commit's files, the newest last.
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    gated: bool = False
    private: bool = False

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = files
        return self.head


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        #: Each request for a model: its method, its path, and whether it had the token.
        self.requests = []
        #: While it is set, connections are closed with no answer.
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, folder, **access):
        """Make the folder's files the repository's next commit, and return that."""
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        repository = self.repositories.setdefault(name, Repository(**access))
        return repository.commit({file.relative_to(folder).as_posix(): file.read_bytes() for file in files})

    def environment(self, home):
        """What points another process at this hub, with an empty cache and no token."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def serve_this_process(self, home, monkeypatch):
        """The hub's client has read its environment already. Warm ranks are left as they are."""
        from huggingface_hub import constants

        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", self.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr("lorakit.models.hub._known", {})
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        look_up = socket.getaddrinfo

        def only_loopback(host, *args, **options):
            assert host == "127.0.0.1", f"a request was about to leave this machine, for {host}"
            return look_up(host, *args, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        self.log_in(None, monkeypatch)

    def log_in(self, token, monkeypatch):
        """As with Colab's Secrets, only this process can read the token."""
        for name in ("huggingface_hub.get_token", "huggingface_hub.utils._headers.get_token"):
            monkeypatch.setattr(name, lambda: token)


@contextmanager
def running(home, monkeypatch):
    """A hub that this process talks to, with its cache in `home`."""
    with MockHub() as hub:
        hub.serve_this_process(home, monkeypatch)
        yield hub
        hub.shutdown()


def run_card(folder, **paths):
    """The variables that a model card's code makes. `paths` has the folder for each local model's name."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    for name, path in ({"this/folder": folder} | paths).items():
        code = code.replace(f"path/to/{name}", str(path))
    exec(code, variables := {})
    return variables


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if found := re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.+))?)?", path):
            is_api, name, verb, revision, file = found.groups()
        if path not in ("/api/repos/create", "/api/validate-yaml") and not (found and (is_api or verb)):
            return self.send(404)
        hub.requests.append((self.command, path, self.has_token))
        if hub.is_down:
            return None
        if path == "/api/validate-yaml":
            return self.send(200, {})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        repository = hub.repositories.get(name)
        if repository is None or (repository.private and not self.has_token):
            return self.send(401, code="RepoNotFound")
        commit = repository.head if revision in (None, "main") else revision
        if commit not in repository.commits:
            return self.send(404, code="RevisionNotFound")
        return getattr(self, verb or "revision")(name, repository, commit, file)

    do_GET = do_HEAD = do_POST = answer

    def revision(self, name, repository, commit, _):
        siblings = [{"rfilename": file} for file in repository.commits[commit]]
        self.send(200, {"id": name, "sha": commit, "private": repository.private, "siblings": siblings})

    def tree(self, name, repository, commit, folder):
        files = repository.commits[commit].items()
        listed = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files]
        self.send(200, [entry for entry in listed if entry["path"].startswith(folder or "")])

    def resolve(self, name, repository, commit, file):
        if repository.gated and not self.has_token:
            return self.send(403 if "Authorization" in self.headers else 401, code="GatedRepo")
        if (data := repository.commits[commit].get(file)) is None:
            return self.send(404, code="EntryNotFound", **{"X-Repo-Commit": commit})
        return self.send(200, data, **{"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    def create(self, asked):
        name = f"{asked.get('organization') or USER}/{asked['name']}"
        if not self.has_token or not name.startswith(f"{USER}/"):
            return self.send(403)
        exists = name in self.server.repositories
        if not exists:
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repositories[name] = Repository(private=is_private)
            self.server.repositories[name].commit({".gitattributes": b""})
        return self.send(409 if exists else 200, {"url": f"{self.server.url}/{name}"})

    def preupload(self, *_):
        files = json.loads(self.body)["files"]
        self.send(200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})

    def commit(self, name, repository, *_):
        files = dict(repository.files)
        for change in map(json.loads, self.body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        commit = repository.commit(files)
        self.send(200, {"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})

    def send(self, status, content=b"", code=None, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data), "X-Error-Code": code or ""}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
