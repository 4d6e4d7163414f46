"""`fedmeta deploy status`: what a server kit and its SuperLink know. It affects no run."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import httpx

from fedmeta.core.files import Json
from fedmeta.deployment.kits import ServerKit, revoked_in
from fedmeta.deployment.link import open_link
from fedmeta.deployment.renewal import expiry_of, expiry_warning
from fedmeta.deployment.runs import config_of
from fedmeta.federation.messages import software
from fedmeta.privacy import Ledger
from fedmeta.storage.folder import RunFolder

FORMAT = 1


def status_of(kit: ServerKit) -> Json:
    online: set[str] = set()
    is_up = is_busy = False
    with open_link(kit) as link:
        latest = link.latest()
        with suppress(httpx.HTTPError):
            online, is_busy, is_up = link.control.online(), bool(link.control.running()), True
    run = latest if latest and latest.started else None
    met, revoked = run.met() if run else {}, revoked_in(kit.folder, kit.settings.clients)
    clients = [
        {
            "client": index,
            "enrolled": index not in revoked,
            "connected": f"client-{index}" in online,
            **{key: met.get(str(index), {}).get(key) for key in ("software", "examples", "fault")},
        }
        for index in range(kit.settings.clients)
    ]
    ledger = Path((run and config_of(run).ledger.path) or kit.folder / "ledger.json")
    return {
        "format": FORMAT,
        "server": {"running": is_up, "port": kit.settings.port, "software": software()},
        "certificate": {"expires": expiry_of(kit).isoformat(), "warning": expiry_warning(kit)},
        "clients": clients,
        "run": run and _run(run, is_busy=is_busy),
        "budget": {"ledger": str(ledger), **asdict(Ledger(ledger).balance())}
        if ledger.exists()
        else None,
    }


def _run(folder: RunFolder, *, is_busy: bool) -> Json:
    failure = None
    with suppress(FileNotFoundError):
        failure = folder.failure.read_text("utf-8")
    ended = "finished" if folder.finished else failure and "stopped"
    return {
        "folder": str(folder.path),
        "state": ended or ("running" if is_busy else "interrupted"),
        "round": max((line["round"] for line in folder.metrics()), default=0),
        "rounds": config_of(folder).pretrain.rounds,
        "failure": failure,
    }
