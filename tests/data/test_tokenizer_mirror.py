"""A mirror of the Hub that serves a model's files, and no list of them."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizer_cases import TEMPLATE, chat_tokenizer

from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.errors import UserError

NAME, COMMIT = "lab/chat", "a" * 40


@pytest.fixture(params=["EntryNotFound", None], ids=["as the Hub", "plain 404"])
def answers(request, tmp_path, monkeypatch):
    """The mirror's status and body for each path."""
    files = chat_tokenizer(tmp_path / "served").iterdir()
    answers = {f"/{NAME}/resolve/main/{file.name}": (200, file.read_bytes()) for file in files}
    answers[f"/api/models/{NAME}/revision/main"] = (200, json.dumps({"id": NAME, "sha": "b" * 40}).encode())

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, body = answers.get(self.path, (404, b""))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            if "/resolve/" in self.path:
                self.send_header("X-Repo-Commit", COMMIT)
                if status == 404 and request.param:
                    self.send_header("X-Error-Code", request.param)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield answers
        server.shutdown()


def test_the_whole_tokenizer_comes_and_stays_for_offline_use(answers):
    for offline in (False, True):
        tokenizer = load_tokenizer(NAME, offline=offline)
        assert (tokenizer.vocab_size, tokenizer.eod) == (259, 257)
        assert (tokenizer.settings["chat_template"], tokenizer.settings["model_max_length"]) == (TEMPLATE, 777)


def test_a_file_that_is_refused_is_not_taken_for_absent(answers):
    answers[f"/{NAME}/resolve/main/chat_template.jinja"] = (403, b"")
    with pytest.raises(UserError, match="Cannot load the tokenizer lab/chat"):
        load_tokenizer(NAME)


def test_a_name_that_the_mirror_lacks_is_refused(answers):
    with pytest.raises(UserError, match=r"Cannot load the tokenizer lab/other: .*404"):
        load_tokenizer("lab/other")
