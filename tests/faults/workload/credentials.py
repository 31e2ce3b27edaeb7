"""Using a credential, replacing it, and searching for it."""

from tests.faults.searches import search_sandbox
from tests.harness.internet import ADDRESS, AUTHORIZATION, TOKEN


def spec_for(site):
    network = {"mode": "NETWORK_MODE_ALLOWLIST", "allowed_hosts": [ADDRESS]}
    return {"network": network, "credentials": _credentials(site, "first")}


def _credentials(site, version):
    """Each value holds the token, so one search finds any of them."""
    host = f"{ADDRESS}:{site.port}"
    return [
        {"host": host, "value": AUTHORIZATION},
        {"host": host, "header": "x-key", "value": TOKEN + version},
    ]


def use_credential(client):
    population, site = client.population, client.deployment.site
    candidates = [each for each in list(population.sandboxes) if each in population.with_credential]
    sandbox_id = population.pick(client.rng, candidates)
    if client.rng.random() < 0.3:
        client.call(
            "UpdateSandbox", sandbox_id=sandbox_id, credentials=_credentials(site, client.new_id("key"))
        )
    # The site answers 401 without the credential. curl fails, and is repeated, while no server is there.
    script = f"curl --silent --max-time 5 --write-out '%{{http_code}}' https://{ADDRESS}:{site.port}/hello"
    client.note(
        f"the site's answer to {sandbox_id}", b"hello\n200", client.run_to_end(sandbox_id, script).encode()
    )
    client.call("GetLogs", sandbox_id=sandbox_id, tail=20)
    if client.rng.random() < 0.3:
        sandbox = client.require("GetSandbox", sandbox_id=sandbox_id).sandbox
        search_sandbox(client.history, client.provider, [sandbox])
