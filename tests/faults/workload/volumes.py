"""A volume's whole life."""


def use_volume(client):
    """One sandbox writes it and is destroyed, and another reads it."""
    volume_id, writer = client.new_id("volume"), client.new_id("box")
    mount = {"volume_id": volume_id, "path": "/volume"}
    client.provider.prepare_volume()
    try:
        client.require(
            "CreateVolume", volume_id=volume_id, provider=client.provider.name, size_bytes=16 << 20
        )
        try:
            client.require("CreateSandbox", sandbox_id=writer, spec={"mounts": [mount]})
            client.run_to_end(writer, f"echo {volume_id} > /volume/kept")
        finally:
            client.caller.insist("DestroySandbox", sandbox_id=writer)
        expected, mounts = f"{volume_id}\n".encode(), [mount | {"read_only": True}]
        client.expect_in_new_sandbox(f"the file in {volume_id}", expected, "cat /volume/kept", mounts=mounts)
    finally:
        _delete(client, volume_id)


def _delete(client, volume_id):
    """A RunOnce's sandbox goes a moment after its answer."""
    for _ in client.caller.budgets(f"deleting {volume_id}"):
        if client.caller.insist("DeleteVolume", volume_id=volume_id).reason != "VOLUME_IN_USE":
            return
