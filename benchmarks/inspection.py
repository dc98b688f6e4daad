"""What the gateway adds where it ends TLS, swaps a secret and counts tokens, beside direct TLS.

It runs in the tests' network, which has no uplink, so it needs root or user namespaces.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from network import in_a_world
from support import keyed_server
from support.model_replies import Bill, anthropic, frame
from support.network import without_proxies

BULK = 256 << 20
WHOLE, (START, EVENT, *REST) = anthropic(Bill("model", 1000, 50), ["a few words of text"])

CLIENT = f"""
import http.client, json, os, statistics, time
connection = http.client.HTTPSConnection("allowed.test", {keyed_server.PORT})

def ask(wish):
    headers = {{"x-api-key": os.environ["MODEL_KEY"], "x-wish": wish}}
    connection.request("POST", "/v1/messages", bytes(4096), headers)
    assert (reply := connection.getresponse()).status == 200
    return reply

def request():
    began = time.perf_counter()
    ask("plain").read()
    return 1000 * (time.perf_counter() - began)

def events():
    stamps = (line for line in ask("paced") if b'"sent"' in line)
    return [1000 * (time.monotonic() - json.loads(line[5:])["sent"]) for line in stamps]

def rate(wish):
    total, began, reply = 0, time.perf_counter(), ask(wish)
    while piece := reply.read(1 << 20):
        total += len(piece)
    assert total >= {BULK}
    return total / 1e6 / (time.perf_counter() - began)

delays = [statistics.median(each) for each in ([request() for _ in range(500)], events())]
rates = [statistics.median(rate(wish) for _ in range(3)) for wish in ("text", "events")]
print(json.dumps(delays + rates))
"""


class Model(keyed_server.Mirror):
    disable_nagle_algorithm = True

    def answer(self, request):
        assert request.headers["x-api-key"] == keyed_server.KEY
        if (wish := request.headers["x-wish"]) == "plain":
            self.reply(200, json.dumps(WHOLE).encode())
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in {"paced": paced_events, "text": long_text, "events": many_events}[wish]():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


def paced_events():
    yield frame(START)
    for _ in range(500):
        time.sleep(0.004)
        yield frame(EVENT | {"sent": time.monotonic()})
    yield from map(frame, REST)


def bulk(unit):
    block = unit * ((1 << 18) // len(unit) + 1)
    return (block for _ in range(BULK >> 18))


def long_text():
    before, _, after = json.dumps(WHOLE).encode().partition(b"a few words of text")
    yield before
    yield from bulk(b"A line of the reply, which is about as long as a line of code is.\\n")
    yield after


def many_events():
    yield frame(START)
    yield from bulk(frame(EVENT))
    yield from map(frame, REST)


def measure(world):
    keyed_server.serve(world, Model)
    environ = without_proxies(os.environ) | {
        "SANDBOX_STATE_DIR": str(world.folder / "state"),
        "SSL_CERT_FILE": str(world.certificate),
        "MODEL_KEY": keyed_server.KEY,
    }

    def client(*prefix):
        command = [*prefix, sys.executable, "-c", CLIENT]
        return json.loads(world.host(subprocess.check_output, command, env=environ))

    direct, report = client(), world.folder / "report.json"
    options = [
        "--quiet",
        "--report",
        report,
        f"--secret=MODEL_KEY@allowed.test:{keyed_server.PORT}",
    ]
    for route, seal in (("namespace", "namespaces"), ("seccomp", "landlock")):
        figures = client(sys.executable, "-m", "sandbox", "run", "--seal", seal, *options, "--")
        tokens = json.loads(report.read_text())["usage"]["tokens"]
        assert (tokens["input"], tokens["output"]) == (507 * 1000, 507 * 50)
        pairs, row = list(zip(figures, direct, strict=True)), f"| With a secret, {route} route:"
        for what, (ours, theirs) in zip(("a request", "an event"), pairs[:2], strict=True):
            added = f"{ours - theirs:.2f} ms (direct: {theirs:.2f} ms)"
            print(f"{row} added to {what} | {added} | at most 2 ms |")
        for what, (ours, theirs) in zip(("one long reply", "small events"), pairs[2:], strict=True):
            print(
                f"{row} {what} | {ours:.0f} MB/s (direct: {theirs:.0f} MB/s) | at least 100 MB/s |"
            )


if __name__ == "__main__":
    in_a_world(measure)
