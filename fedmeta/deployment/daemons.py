"""The two Flower programs that `fedmeta deploy server` starts, in its kit's folder.

They read their secrets from the kit and the environment. Other users can see a process's arguments.
"""

import os
import sys
from pathlib import Path

from fedmeta.deployment.kits import open_server_kit
from fedmeta.deployment.link import TASK_TOKEN, loopback_files
from fedmeta.federation.flower_internals.superlink import run_server_app, run_superlink


def main(program: str) -> None:
    kit = open_server_kit(Path())
    files, port = loopback_files(kit), kit.settings.control_port
    if program == "flwr-serverapp":
        token = os.environ.pop(TASK_TOKEN)
        run_server_app(f"127.0.0.1:{port}", files.ca.read_bytes(), files.secret(), token)
        return
    arguments = [
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--ssl-ca-certfile", str(files.ca)),
        *("--ssl-certfile", str(files.certificate)),
        *("--ssl-keyfile", str(files.key)),
        *("--isolation", "process"),  # the server starts each ServerApp itself
        "--enable-supernode-auth",
    ]
    run_superlink(arguments, files.secret())


if __name__ == "__main__":
    main(sys.argv[1])
