"""What the network tests use inside a run. Each attempt gives its result, or its error's name."""

import errno
import functools
import json
import signal
import socket
import ssl
import sys
import threading


def attempt(function):
    @functools.wraps(function)
    def attempting(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except socket.gaierror:
            return "no such name"
        except ssl.SSLError:
            return "no handshake"
        except OSError as error:
            return errno.errorcode.get(error.errno, repr(error))

    return attempting


def exchange(connection):
    with connection:
        connection.sendall(b"ping")
        return connection.recv(100).decode()


@attempt
def tcp(host, port=7):
    return exchange(socket.create_connection((host, port)))


@attempt
def unix(address, kind=socket.SOCK_STREAM):
    with socket.socket(socket.AF_UNIX, kind) as connection:
        connection.connect(address)
        return exchange(connection)


@attempt
def udp(address, port=7, data=b"ping", connected=False):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        if connected:
            sender.connect((address, port))
            sender.send(data)
            return sender.recv(100).decode()
        return sender.sendmsg([data], [], 0, (address, port)) and "sent"


@attempt
def fast_open(address, port=7):
    with socket.socket() as connection:
        return connection.sendto(b"ping", socket.MSG_FASTOPEN, (address, port)) and "sent"


@attempt
def with_socket(*kind, to=None):
    with socket.socket(*kind) as made:
        return made.connect(to) if to else "made"


@attempt
def tls(host, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        context.wrap_socket(socket.create_connection((host, 443)), server_hostname=name).close()
    except ConnectionResetError:
        return "no handshake"
    return "handshake"


lookup = attempt(socket.gethostbyname)


def serve(address, family=socket.AF_INET, kind=socket.SOCK_STREAM):
    """An echo server. Returns the address that it got."""
    server = socket.socket(family, kind)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(address)
    server.listen()

    def loop():
        while True:
            with server.accept()[0] as connection:
                connection.sendall(connection.recv(100))

    threading.Thread(target=loop, daemon=True).start()
    return server.getsockname()


def show(**results):
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    signal.alarm(50)
    exec(sys.argv[1])
