"""A secret that is made on first use, so that none is committed."""

import fcntl
import secrets
from pathlib import Path


def stored_secret(path: Path, nbytes: int = 48) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("r+") as file:
        # The web server and the worker start together and must agree.
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (secret := file.read()):
            secret = secrets.token_urlsafe(nbytes)
            file.write(secret)
        return secret
