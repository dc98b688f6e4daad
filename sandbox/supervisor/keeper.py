"""The keeper: one thread that waits on events, and takes every run through the one lifecycle.

    prepare -> launch -> watch -> snapshot -> first signal and CONT -> grace
            -> KILL until empty -> verify -> tell the client -> release -> report

`preparation` has the first step, `watch` those from launch to verify, and this module the rest.

It hears `cancel` (signal, grace, at) and `look` from the client, and tells the client:

    draft      site, report     where the run lives; sent before anything is made
    notice     text, is_alert
    report     fields           news for the draft
    starting   began, deadline
    launched                    the command has been executed
    seen       processes        the answer to `look`
    ending     ending, kill_at  the teardown has begun
    alive                       each second, from the run's ending until its verdict
    verified   report           before any clearing up, and again if that adds to the report
    published  is_cleared       the report and the record are written; twice, if the temporary
                                folder takes long to remove
"""

from __future__ import annotations

import os
import signal
from functools import partial

from sandbox.report import model as report
from sandbox.report.model import EXIT_FAILED, Ending
from sandbox.supervisor.endings import Endings
from sandbox.supervisor.ledger import Ledger
from sandbox.supervisor.preparation import Preparation
from sandbox.supervisor.scribe import Scribe
from sandbox.supervisor.services import Services
from sandbox.supervisor.sides import Sides
from sandbox.supervisor.spec import Launch
from sandbox.supervisor.staging import Interrupted, Stager, abort
from sandbox.supervisor.watch import Watch
from sandbox.units import signal_name
from sandbox_platform import host
from sandbox_platform.contract import Refused
from sandbox_platform.contract.causes import cannot_import, in_words
from sandbox_platform.posix import forking
from sandbox_platform.posix.channel import Channel, Message
from sandbox_platform.posix.loop import Loop

CANCELLING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def become_keeper(launch: Launch, client: Channel, client_to_init: Channel) -> None:
    """The whole life of a newly forked keeper, in which every signal starts out blocked."""
    waker = host.Waker()
    os.setsid()  # before anything is made, so that a kill of the client's group leaves nothing
    host.take_role("sandbox-keeper")
    os.umask(launch.umask & 0o077)
    forking.allow_many_descriptors()  # a teardown holds one for each process
    try:
        forking.close_all_but([2, client.fd, client_to_init.fd, *launch.descriptors()])
        if "cwd" in launch.handles:
            os.fchdir(launch.handles["cwd"])
        Keeper(launch, client, client_to_init, waker).run()
    except OSError as error:
        client.send("crashed", error=in_words(error))
    except Exception as error:
        client.send("crashed", error=repr(error))
        raise
    finally:
        client.flush()


class Keeper:
    """What every run needs, whether or not its command starts."""

    def __init__(
        self, launch: Launch, client: Channel, client_to_init: Channel, waker: host.Waker
    ) -> None:
        self.launch = launch
        self.waker = waker
        self.client = client
        self.client_to_init = client_to_init
        self.loop = Loop(self_waking=True)
        self.endings = Endings(self.loop, launch.policy.grace)
        self.ledger = Ledger(launch, client)
        self.sides = Sides()
        self.scribe = Scribe(self.loop, self.sides, self.ledger)
        self.services = Services(self.loop, self.sides, self._on_service, self.endings.abandon)
        self._preparation = Preparation(launch, self.ledger)
        self._watch: Watch | None = None

    def run(self) -> None:
        orphaned = partial(self.endings.abandon, "the process that started the run died")
        self.loop.on_message(self.client, self._on_client, orphaned)
        for number in CANCELLING_SIGNALS:
            reason = f"the keeper got {signal_name(number)}"
            self.loop.on_signal(number, partial(self.endings.cancel, reason, 128 + number))
        self.loop.on_signal(signal.SIGCHLD, lambda: None)  # the caller may have ignored it
        status, duration = None, 0.0
        if watch := self._prepare():
            self._watch = watch
            status, duration = watch.see_through(self._preparation.parts)
        else:
            self.ledger.report["cleanup"] = report.nothing_to_clean()
        report.conclude(self.ledger.report, self.endings.final(), status, duration)
        self.ledger.tell_verdict()
        for part in reversed(self._preparation.parts):
            part.release()
        self.ledger.close(self.loop)
        if watch:
            watch.reap_our_own()

    def _prepare(self) -> Watch | None:
        """None, with the ending chosen, if the command is not to start."""
        endings = self.endings
        stager = Stager(self.launch, self.loop, self.client_to_init, lambda: bool(endings.chosen))
        try:
            backend, stage = self._preparation.run(stager)
            self.loop.turn(0)  # a cancellation may be waiting
            if self.launch.dry_run:
                for part in self._preparation.parts:
                    part.services()  # which may refuse
                endings.end(Ending("not_started", 0, "dry run"))
            elif not endings.chosen:
                watch = Watch(self, backend, stage)
                for part in self._preparation.parts:
                    for service in part.services():
                        self.services.start(service)
                return watch
        except Interrupted:
            pass
        except Refused as error:
            endings.end(Ending("not_started", EXIT_FAILED, str(error)))
        except OSError as error:
            endings.end(
                Ending("not_started", EXIT_FAILED, f"cannot set the run up: {in_words(error)}")
            )
        except ImportError as error:
            endings.end(Ending("not_started", EXIT_FAILED, cannot_import(error)))
        if self._preparation.stage:
            self.sides.kill_all()
            abort(self._preparation.stage.init_pid)
        return None

    def _on_client(self, message: Message) -> None:
        if message["event"] == "cancel":
            number = message["signal"]
            reason = f"cancelled by {signal_name(number)}" if number else "cancelled"
            self.endings.cancel(reason, 128 + (number or signal.SIGTERM), number, message["at"])
            if self._watch:
                self._watch.shorten_grace(message["grace"])
        elif self._watch:
            self._watch.show_client()

    def _on_service(self, message: Message) -> None:
        if message["event"] == "report":
            self.ledger.update(message["fields"])
            self.scribe.note_change()
        elif message["event"] == "notice":
            self.ledger.notice(message["text"], message.get("is_alert", False))
            self.scribe.note_change()
        elif message["event"] == "end":
            self.endings.hear_service(message)
            if message.get("at_once") and self._watch:
                self._watch.kill_without_warning()
