from tests.faults import machine
from tests.harness import modal_backend
from tests.harness.pool import cgroup_name
from tests.harness.waiting import wait_for


def test_the_search_for_leaks_sees_each_part_of_a_live_sandbox_and_none_of_a_destroyed_one(
    start_server, tmp_path
):
    with modal_backend.stand_in(tmp_path) as modal:
        server = start_server(modal_backend.backend_for(modal))
        boxes = [server.create(provider="local"), server.create()]
        uids = {box.created.uid for box in boxes}
        local = boxes[0].created
        kinds = {leftover.split()[0] for leftover in machine.leftovers(server, modal, uids)}
        has_cgroup = cgroup_name(local.pid) is not None
        assert kinds == {"Modal", "process", "directory", *["cgroup"] * has_cgroup}
        for box in boxes:
            box.destroy()
        wait_for(lambda: not machine.leftovers(server, modal, uids))
