"""How ranks start and end, on one host and on two: a loss gives an error, and nothing is left behind or exposed."""

import os
import signal
from pathlib import Path

import pytest
from jobs import PROMPT, RANK_TIMEOUT, REQUEST, error_after, open_addresses
from namespaces import ip, two_hosts

from server import Server, StartError

pytestmark = pytest.mark.mpi

FLAGS = ("--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init", "--max-num-seqs", 2)
FLAGS += ("--rank-timeout", RANK_TIMEOUT)
MPIRUN = ("mpirun", "--allow-run-as-root")


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint("kimi_linear")


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "Rank 3 has ended"), (signal.SIGSTOP, "Rank 3 has been silent for 3 s")]
)
def test_a_lost_rank_fails_open_requests_and_ends_the_server(model, job, blow, cause):
    with Server(model, *FLAGS, "-tp", 2, "-dp", 2, env=job.env) as server, job.leaving_nothing():
        assert cause in error_after(lambda: os.kill(job.rank(3), blow), server)
        assert server.process.wait(20) == 1
        assert cause in server.log()


def test_ranks_do_not_outlive_their_leader(model, job):
    with Server(model, *FLAGS, "-tp", 2, env=job.env) as server, job.leaving_nothing():
        assert job.rank(1) != server.process.pid
        server.process.kill()


@pytest.mark.parametrize("prefix", [(), (*MPIRUN, "-n", 1)], ids=["alone", "as trtllm-serve is started"])
def test_ranks_on_one_host_keep_to_loopback_and_stop_together(model, job, prefix):
    with Server(model, *FLAGS, "-dp", 2, env=job.env, prefix=prefix) as server, job.leaving_nothing():
        assert server.complete(PROMPT, **REQUEST)["usage"]["completion_tokens"] == REQUEST["max_tokens"]
        assert os.sched_getaffinity(job.rank(0)) == os.sched_getaffinity(job.rank(1)) == os.sched_getaffinity(0)
        if not prefix:
            addresses = open_addresses(job)
            assert len(addresses) > 2
            assert set(addresses) <= {"0100007F", "00000000000000000000000001000000"}
        os.kill(job.rank(0), signal.SIGTERM)
        assert server.process.wait(20) == 0


@pytest.fixture
def cluster(tmp_path):
    """The far host, and an mpirun that starts a rank on each. The test itself runs on the near one."""
    with two_hosts() as (near, far):
        ssh = tmp_path / "remote_shell"
        ssh.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {far.name} unshare --uts sh -c "hostname far; $*"\n')
        ssh.chmod(0o755)
        # mpirun and its daemon wait for each other until TCP gives up, which by default takes many minutes.
        for host in (near, far):
            with host.entered():
                Path("/proc/sys/net/ipv4/tcp_retries2").write_text("4")
        settings = {"plm_rsh_agent": ssh, "oob_tcp_keepalive_time": RANK_TIMEOUT + 1}
        settings |= {"oob_tcp_keepalive_intvl": 1, "oob_tcp_keepalive_probes": 2, "pml": "ob1"}
        options = [word for setting in settings.items() for word in ("--mca", *setting)]
        with near.entered():
            yield far, (*MPIRUN, *options, "--bind-to", "none", "-H", f"{near.address},{far.address}", "-n", 2)


def test_two_hosts_answer_as_one_until_a_rank_is_killed(model, job, cluster):
    _, mpirun = cluster
    with Server(model, *FLAGS) as server:
        expected = server.complete(PROMPT, **REQUEST)["choices"]
    with Server(model, *FLAGS, "-tp", 2, env=job.env, prefix=mpirun) as server, job.leaving_nothing():
        assert os.readlink(f"/proc/{job.rank(0)}/ns/net") != os.readlink(f"/proc/{job.rank(1)}/ns/net")
        assert server.complete(PROMPT, **REQUEST)["choices"] == expected
        assert "stopping" in error_after(lambda: os.kill(job.rank(1), signal.SIGKILL), server)
        assert server.process.wait(20) != 0
        assert "rank 1" in server.log()


def test_a_cut_link_ends_the_ranks_on_both_hosts(model, job, cluster):
    far, mpirun = cluster
    with Server(model, *FLAGS, "-dp", 2, "-ep", env=job.env, prefix=mpirun) as server, job.leaving_nothing():
        assert "Rank 1 has been silent" in error_after(far.unplug, server)
        assert server.process.wait(20) != 0


def test_a_firewall_between_the_ranks_ends_the_start(model, job, cluster):
    """mpirun reaches its daemon, but the ranks' own ports are blocked."""
    far, mpirun = cluster
    for end in ("sport", "dport"):
        ip("-n", far.name, "rule", "add", "ipproto", "tcp", end, "1024-2047", "blackhole")
    with job.leaving_nothing(), pytest.raises(StartError, match="has not reached the others within 3 s"):
        Server(model, *FLAGS, "-tp", 2, env=job.env, prefix=mpirun)


def test_mpirun_must_start_as_many_ranks_as_the_layout_has(model, job):
    with job.leaving_nothing(), pytest.raises(StartError, match="take 4 ranks, and MPI has 2"):
        Server(model, *FLAGS, "-tp", 4, env=job.env, prefix=(*MPIRUN, "--oversubscribe", "-n", 2))
