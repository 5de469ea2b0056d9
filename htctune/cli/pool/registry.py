"""Can a job pull this image? Execute machines have no login, so ask the registry without one.

    python3 htctune/cli/pool/registry.py docker://ghcr.io/OWNER/htctune:TAG

Standard library only: scripts/image.sh runs this file where nothing is installed.
"""

from __future__ import annotations

import json
import re
import sys
from http.client import HTTPException
from typing import Literal
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

TIMEOUT_SECONDS = 5
LOOPBACK = ("localhost", "127.0.0.1", "::1")
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
IMAGE = re.compile(
    r"docker://(?P<host>localhost|[\w-]+(?:[.:][\w-]+)+|\[::1\](?::\d+)?)/(?P<repository>[a-z0-9._/-]+)"
    r"(?::(?P<tag>[\w.-]+))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)


def visibility(image: str) -> Literal["public", "private", "absent", "unreachable"]:
    """Tells what a stranger sees of `docker://host/repository:tag`.

    "private" means refused: GHCR answers the same for a repository that does not exist.
    "unreachable" means no verdict, which includes a name with no registry host in it.
    """
    name = IMAGE.fullmatch(image)
    if not name:
        return "unreachable"
    scheme = "http" if _is_loopback(f"//{name['host']}") else "https"
    version = name["digest"] or name["tag"] or "latest"
    url = f"{scheme}://{name['host']}/v2/{name['repository']}/manifests/{version}"
    try:
        _pull_manifest(url, name["repository"])
    except HTTPError as error:
        if error.code in (401, 403):
            return "private"
        return "absent" if error.code == 404 else "unreachable"
    except (OSError, HTTPException, ValueError):
        return "unreachable"
    return "public"


def how_to_publish(image: str) -> str:
    """Returns the steps that let a job pull an image that `visibility` calls private or absent."""
    host, _, path = image.removeprefix("docker://").partition("/")
    repository = re.split("[:@]", path)[0]
    if host == "ghcr.io":
        owner, _, package = repository.partition("/")
        steps = (
            "GHCR makes a new package private, and answers the same for one that was never pushed.\n"
            "  1. If you have not pushed it yet, run `make push-container`.\n"
            f"  2. Open https://github.com/{owner}?tab=packages and choose {package}.\n"
            "  3. Choose Package settings, then Change visibility under Danger Zone, then Public."
        )
    else:
        steps = (
            "  1. If you have not pushed it yet, run `make push-container`.\n"
            f"  2. In the settings of {host}, allow anonymous pulls of {repository}."
        )
    return (
        f"A job has no login, and cannot pull {image} without one.\n{steps}\n"
        "To keep the image private, run `make sif` and submit with that file."
    )


def _is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in LOOPBACK


def _pull_manifest(url: str, repository: str) -> None:
    request = Request(url, method="HEAD", headers={"Accept": ", ".join(MANIFEST_TYPES)})
    try:
        urlopen(request, timeout=TIMEOUT_SECONDS).close()
    except HTTPError as error:
        # Even a public image may need a token, which the registry then gives to anyone.
        challenge = error.headers.get("WWW-Authenticate", "")
        if error.code != 401 or not challenge.lower().startswith("bearer "):
            raise
        token = _anonymous_token(challenge, repository, allow_http=_is_loopback(url))
        request.add_unredirected_header("Authorization", f"Bearer {token}")
        urlopen(request, timeout=TIMEOUT_SECONDS).close()


def _anonymous_token(challenge: str, repository: str, allow_http: bool) -> str:
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    realm = fields.get("realm", "")
    if not (realm.startswith("https://") or (allow_http and realm.startswith("http://") and _is_loopback(realm))):
        raise ValueError(f"not a token service: {realm!r}")
    query = urlencode({"service": fields.get("service", ""), "scope": f"repository:{repository}:pull"})
    with urlopen(f"{realm}{'&' if '?' in realm else '?'}{query}", timeout=TIMEOUT_SECONDS) as response:
        answer = json.load(response)
    if not isinstance(answer, dict):
        raise ValueError("not a token")
    return answer.get("token") or answer.get("access_token", "")


def main() -> None:
    if len(sys.argv) != 2 or not IMAGE.fullmatch(sys.argv[1]):
        sys.exit("Usage: registry.py docker://HOST/REPOSITORY:TAG")
    image = sys.argv[1]
    seen = visibility(image)
    if seen == "unreachable":
        sys.exit(f"The registry gave no answer about {image}. Check the name and the network, then try again.")
    if seen != "public":
        sys.exit(how_to_publish(image))
    print(f"Anyone can pull {image}, so a job can.")


if __name__ == "__main__":
    main()
