"""Who the server answers, and what it refuses."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from benchmarks.browser import serving
from shardwright import InputError, explore, plan
from shardwright.explorer import limits

JOB = {"gpu": "h100", "gpus": "1", "global_batch": "1", "seq_len": "128"}


@pytest.fixture
def token(server):
    return server.address.partition("token=")[2]


@pytest.fixture
def send(server):
    def send(path, body=None, **headers):
        connection = HTTPConnection(urlsplit(server.origin).netloc, timeout=120)
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    return send


@pytest.fixture
def ask(send, token):
    def ask(body):
        body = body if isinstance(body, bytes) else json.dumps(body)
        return json.loads(send("/api/answer", body, Authorization=f"Bearer {token}").text)

    return ask


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_the_token_opens_the_page_and_its_cookie_opens_no_answer(send, token):
    for path in ("/", "/?token=wrong", "/?token=%C3%A9", "/static/main.js", "/plotly.js"):
        assert send(path).status == 403
    page = send(f"/?token={token}")
    assert page.status == 200
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    cookie = page.headers["Set-Cookie"].partition(";")[0]
    assert token not in cookie + page.text

    assert send("/static/main.js", Cookie=cookie).status == 200
    assert send("/static/../routes.py", Cookie=cookie).status == 404
    assert send("/api/controls", "{}", Cookie=cookie).status == 403
    assert send("/api/controls", "{}", Authorization=f"Bearer {token}").status == 200


@pytest.mark.parametrize(
    "header",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1:1"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_another_host_or_origin_is_refused_even_with_the_token(send, token, header):
    assert send("/api/controls", "{}", Authorization=f"Bearer {token}", **header).status == 403
    refused = send(f"/?token={token}", **header)
    assert (refused.status, refused.headers["Set-Cookie"]) == (403, None)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b" " * (limits.MAX_REQUEST_BYTES + 1), "the limit is 2 MiB"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\xff", "not valid JSON"),
        ([], "expected keys and values"),
        ({"job": {"files": {"../a.sh": ""}}}, "must match"),
        ({"job": {"files": dict.fromkeys("abcdefghi", "")}}, "at most 8"),
        ({"job": {"fields": {"model": "m" * 401}}}, "at most 400"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_so(ask, body, words):
    assert words in ask(body)["problem"]["message"]


def test_a_hugging_face_id_is_read(ask, config, tmp_path):
    (tmp_path / "config.json").write_text(config)
    found = plan(tmp_path, gpu="h100", gpus=1, global_batch=1, seq_len=128)
    answer = ask({"job": {"fields": JOB | {"model": "someone/tiny"}}})
    assert answer["plan"]["step_time_s"] == found.recommended.step_time_s


def test_a_port_that_is_taken_is_named(run, server):
    refused = run("explore --no-browser --port", urlsplit(server.origin).port)
    assert (refused.code, refused.out) == (2, "")
    assert "Give another --port" in refused.err


def test_ctrl_c_stops_it_and_each_run_has_its_own_token(token):
    # A shell's background job ignores SIGINT, and would pass that on.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with serving() as other:
        signal.signal(signal.SIGINT, earlier)
        other.process.send_signal(signal.SIGINT)
        assert other.process.wait(120) == 130
    assert token not in other.address


def test_the_librarys_call_serves_until_it_is_interrupted_and_frees_its_port(monkeypatch, capsys):
    visits = []

    def visit(address):
        parts = urlsplit(address)
        try:
            with closing(HTTPConnection(parts.netloc, timeout=120)) as connection:
                connection.request("GET", f"/?{parts.query}")
                visits.append((address, parts.port, connection.getresponse().status))
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr("webbrowser.open", visit)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    explore()
    signal.signal(signal.SIGINT, earlier)
    ((address, port, status),) = visits
    assert (capsys.readouterr().out.splitlines()[0], status) == (address, 200)
    socket.create_server(("127.0.0.1", port)).close()

    with pytest.raises(InputError, match="port"):
        explore(port=70_000)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="main thread"):
        pool.submit(explore).result()
