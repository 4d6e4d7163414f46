"""A deployment's status, for a terminal."""

from rich import box
from rich.table import Table

from fedmeta.cli.terminal import plain_console
from fedmeta.core.files import Json

_STATES = {
    "running": "is under way",
    "finished": "is finished",
    "stopped": "has stopped. `fedmeta deploy resume` goes on with it",
    "interrupted": "was cut off. It goes on when the server starts, or by `fedmeta deploy resume`",
}


def print_status(status: Json) -> None:
    console, server, certificate = plain_console(), status["server"], status["certificate"]
    state = f"listens on port {server['port']}" if server["running"] else "is not running"
    console.print(f"The server {state}. Its machine has {server['software']}.")
    console.print(
        certificate["warning"] or f"Its certificate is valid until {certificate['expires'][:10]}."
    )
    if run := status["run"]:
        reached = f"after {run['round']:,} of {run['rounds']:,} rounds"
        console.print(f"The run in {run['folder']}, {reached}, {_STATES[run['state']]}.")
        if run["failure"]:
            console.print(f"  {run['failure']}")
    else:
        console.print("Nothing has been submitted.")
    if budget := status["budget"]:
        left = (
            f"{sign} = {budget[f'remaining_{name}']:g} of {budget[f'total_{name}']:g}"
            for sign, name in (("ε", "epsilon"), ("δ", "delta"))
        )
        console.print(f"The privacy budget has {' and '.join(left)} left.")
    else:
        console.print("No privacy budget has been spent.")

    table = Table("Client", "State", "Images", "Version in that run", box=box.SIMPLE_HEAD)
    for row in status["clients"]:
        state = "connected" if row["connected"] else "away" if row["enrolled"] else "revoked"
        examples = f"{row['examples']:,}" if row["examples"] else ""
        table.add_row(str(row["client"]), state, examples, row["software"] or "")
    console.print(table)
    for row in status["clients"]:
        if row["fault"] and row["enrolled"]:
            console.print(f"Client {row['client']} could not take part: {row['fault']}.")
