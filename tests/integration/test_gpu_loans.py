"""Loans that stay on a GPU: the daemon asks their lender for slices."""

import pytest
from harness import KIB, MIB, fails
from harness.client import STATUSES
from harness.gpu import GpuClient, checksum, piece, size_of, staged
from test_metrics import WITH_METRICS, scrape
from test_upgrade import upgrade

WINDOW = 64 * MIB
READ, DROPPED = 0, 3


@pytest.fixture(params=["one-host", "tcp"])
def hosts(request, tcp_pair):
    return (tcp_pair[0],) * 2 if request.param == "one-host" else tcp_pair


class Loan:
    """The tensor "x" on a GPU of `a`, and a reader at `b` with a buffer for it."""

    def __init__(self, a, b, size, **publish):
        self.source, self.lender, self.reader = a, GpuClient(a), GpuClient(b)
        self.gpu = self.lender.memory(size, seed=1)
        self.buffer = self.reader.attach(self.reader.memory(size))
        self.id = self.lender.lend("x", self.gpu, **publish).id

    def start(self, **fields):
        return self.reader.start_receive(self.source, "x", self.buffer, **fields)

    def start_apart(self):
        """Into a buffer of its own, for receives that run at the same time."""
        buffer = self.reader.attach(self.reader.memory(self.gpu.size))
        return self.reader.start_receive(self.source, "x", buffer), buffer

    def finish(self, receive, selection=None, buffer=None):
        done = self.reader.result(receive, [self.lender]).done
        assert checksum(buffer or self.buffer, [piece(0, done.bytes)]) == checksum(
            self.gpu, selection
        )
        assert done.bytes == (size_of(selection) if selection else self.gpu.size)

    def await_release(self):
        """By then every Supply has had its Done."""
        self.lender.until(lambda: self.id in self.lender.releases)
        assert not self.lender.supplied
        return self.lender.releases[self.id]


@pytest.mark.parametrize("size", [1, 64 * KIB, MIB + 5, 33 * MIB + 1])
@pytest.mark.parametrize("verified", [False, True])
def test_the_bytes_arrive_in_slices(hosts, size, verified):
    loan = Loan(*hosts, size)
    with hosts[0].counting() as growth:
        loan.finish(loan.start(checksum=verified))
    assert loan.await_release() == READ
    assert growth["gpu_fetched_bytes"] == size * (1 + verified)
    assert max(map(size_of, loan.lender.asked)) == min(size, MIB if size < 32 * MIB else 2 * MIB)


def test_slices_may_be_supplied_in_any_order(hosts):
    loan = Loan(*hosts, 5 * MIB + 7)
    receive = loan.start(checksum=True)
    for _ in ("checksum", "content"):
        for fetch in reversed([loan.lender.next_fetch() for _ in range(6)]):
            loan.lender.result(loan.lender.start(finish={}))
            loan.lender.supply(fetch)
    loan.finish(receive)


def test_selections_reach_the_annex_and_every_fetch_is_small(hosts):
    loan = Loan(*hosts, 4 * MIB, annex=MIB, keep=True)
    scattered = [piece(0, 3, stride=7, indexes=range(400_000, 0, -1))]
    strided = [piece(5, 1000, stride=1024, count=3000), piece(4 * MIB - 9, 9)]
    for selection in (scattered, strided):
        loan.finish(loan.start(selection=selection, checksum=True), selection)
    assert max(len(each.indexes) for asked in loan.lender.asked for each in asked) <= 65536
    with fails("OUT_OF_RANGE"):
        loan.reader.result(loan.start(selection=[piece(4 * MIB, 1)]))


def test_a_reader_may_ask_in_parts(local):
    a, b = local.pair({"limits.arriving": "4M"})
    loan = Loan(a, b, 9 * MIB)
    loan.finish(loan.start())
    assert b.counters()["parts_requested"] > 2


def test_reads_without_bytes_fetch_nothing_and_a_mapping_is_refused(daemon):
    loan = Loan(daemon, daemon, KIB, gpu_is_busy=True)
    assert loan.reader.result(loan.start(mode="stat")).done.meta.bytes == KIB
    with fails("FAILED_PRECONDITION", "GPU memory, which cannot be mapped"):
        loan.reader.result(loan.start(mode="map"))
    loan.reader.result(loan.start(has_selection=True))
    assert (loan.await_release(), loan.lender.asked) == (READ, [])


def test_a_busy_gpu_is_asked_once_and_then_left_alone_until_it_answers(hosts):
    loan = Loan(*hosts, 3 * MIB, gpu_is_busy=True, keep=True)
    receives = [loan.start_apart(), loan.start_apart()]
    probe = loan.lender.next_fetch()
    with fails("DEADLINE_EXCEEDED") as caught:
        loan.reader.result(loan.start(timeout=0.2))
    assert "waiting for the lender's GPU" in caught.value.report
    loan.lender.listen()
    assert [len(selection) for selection in loan.lender.asked] == [0]
    loan.lender.supply(probe)
    for receive, buffer in receives:
        loan.finish(receive, buffer=buffer)
    assert all(loan.lender.asked[1:])


@pytest.mark.parametrize("busy", [False, True])
def test_a_lenders_failure_reaches_the_reader_who_keeps_its_share(hosts, busy):
    loan = Loan(*hosts, 3 * MIB, gpu_is_busy=busy)
    receive = loan.start()
    code = STATUSES.index("DATA_LOSS")
    loan.lender.supply(loan.lender.next_fetch(), code=code, message=b"an ECC error")
    with fails("DATA_LOSS", "gpu-client", "an ECC error"):
        loan.reader.result(receive)
    loan.finish(loan.start())
    assert loan.await_release() == READ


@pytest.mark.parametrize(
    ("ranges", "status", "phrase"),
    [
        ([], "INTERNAL", "0 bytes of 1024"),
        ([{"region": 99, "length": KIB}], "INVALID_ARGUMENT", "99"),
    ],
)
def test_wrong_supplies_fail_only_their_transfer(hosts, ranges, status, phrase):
    loan = Loan(*hosts, KIB)
    receive, stranger = loan.start(), GpuClient(hosts[0])
    fetch = loan.lender.next_fetch()
    stranger.result(stranger.supply(fetch, code=1))
    loan.lender.result(loan.lender.supply(fetch, ranges=ranges))
    with fails(status, phrase):
        loan.reader.result(receive)
    receive = loan.start()
    again = loan.lender.next_fetch()
    for repeated in (fetch, again, again):
        loan.lender.result(loan.lender.supply(repeated))
    loan.finish(receive)


def test_a_silent_lender_is_asked_for_a_window_at_most_and_readers_can_leave(hosts):
    a, b = hosts
    lender, reader = GpuClient(a), GpuClient(b)
    buffer = reader.attach(reader.memory(90 * MIB))
    loan = lender.lend("x", lender.memory(buffer.size)).id
    with fails("DEADLINE_EXCEEDED") as caught:
        reader.receive(a, "x", buffer, timeout=0.3)
    assert "waiting for the lender's GPU" in caught.value.report
    for _ in range(3):
        receive = reader.start_receive(a, "x", buffer)
        a.wait_for(parked_requests=1)
        reader.cancel(receive)
        with fails("CANCELLED"):
            reader.result(receive)
    lender.call(name=b"x", remove={})
    assert lender.releases == {loan: DROPPED}
    assert WINDOW / 2 <= sum(map(size_of, lender.asked)) <= WINDOW
    lender.result(lender.supply(lender.next_fetch()))


def test_a_silent_lender_holds_up_no_other_tensor_of_its_host(local):
    a, b = local.pair({"limits.arriving": "1M"})
    loan = Loan(a, b, MIB, keep=True)
    stuck = [loan.start_apart() for _ in range(8)]
    loan.lender.until(lambda: loan.lender.fetches)
    a.client().publish("y", 4 * MIB, seed=3)
    b.client().receive(a, "y", seed=3)
    for receive, buffer in stuck:
        loan.finish(receive, buffer=buffer)


def test_a_stalled_reader_holds_up_no_other_loan(local):
    a, b = local.pair()
    loan = Loan(a, b, 80 * MIB)
    receive = loan.start()
    loan.lender.until(lambda: loan.lender.fetches)
    with b.frozen():
        neighbour, small = GpuClient(a), loan.lender.memory(20 * MIB, seed=2)
        loan.lender.lend("y", small)
        buffer = neighbour.attach(neighbour.memory(small.size))
        neighbour.receive(a, "y", buffer, [loan.lender])
        assert checksum(buffer) == checksum(small)
        assert sum(buffer.size for buffer in loan.lender.supplied.values()) <= WINDOW
    loan.finish(receive)


@pytest.mark.parametrize("fate", ["listed", "evicted", "busy"])
def test_it_dies_with_its_lender(hosts, fate):
    a, _ = hosts
    regions = a.counters()["regions"]
    loan = Loan(*hosts, 4 * MIB, gpu_is_busy=fate == "busy")
    receive = loan.start()
    fetch = loan.lender.next_fetch()
    if fate != "busy":
        loan.lender.supply(fetch)
    if fate == "evicted":
        loan.lender.lend("x", loan.gpu, step=1, keep_last=1)
    loan.lender.close()
    with fails("ABORTED", "lent from GPU memory", "gpu-client", "exited"):
        loan.reader.result(receive)
    loan.reader.close()
    a.wait_for(tensors=0, regions=regions)


def test_a_drop_ends_reads_and_frees_the_slices(hosts):
    loan = Loan(*hosts, 4 * MIB)
    receive = loan.start()
    loan.lender.supply(loan.lender.next_fetch())
    loan.lender.call(name=b"x", remove={})
    with fails("ABORTED", "dropped"):
        loan.reader.result(receive)
    assert loan.await_release() == DROPPED


@pytest.mark.parametrize("fields", [{}, {"checksum": True}, {"busy": True}], ids=str)
@pytest.mark.parametrize("one_host", [False, True])
def test_it_survives_an_upgrade_in_mid_transfer(local, one_host, fields):
    a, b = (local.daemon(),) * 2 if one_host else local.pair()
    loan = Loan(a, b, 4 * MIB, gpu_is_busy="busy" in fields)
    receive = loan.start(checksum="checksum" in fields)
    if "busy" not in fields:
        loan.lender.next_fetch()  # a checksum cannot go on without this one
        loan.lender.supply(loan.lender.next_fetch())
    stale = loan.lender.next_fetch()
    upgrade(a)
    loan.lender.result(loan.lender.supply(stale, code=1))
    loan.finish(receive)
    assert loan.await_release() == READ


def test_the_log_status_and_metrics_say_why_it_was_staged(local):
    daemon = local.daemon(WITH_METRICS)
    loan = Loan(daemon, daemon, KIB, keep=True)
    for _ in range(3):
        loan.finish(loan.start())
    loan.lender.start(gpu_note={"reason": 2, "gpu": b"0000:17:00.0", "text": b"no \x1b[2Jpin"})
    daemon.wait_for_log(r"\(failed_pin, 1 so far\): GPU 0000:17:00.0: no .*pin, says gpu-client")
    assert "gpu-client" not in str(daemon.status()["gpu"]), "other users can read that"
    assert daemon.log.count("switched_off") == 1
    text = daemon.ctl("status").stdout
    assert "gpu.direct = no" in text and "\x1b" not in text + daemon.log
    assert scrape(daemon)['gpu_staged_total{reason="switched_off"}'] == 3
    upgrade(daemon)
    assert staged(daemon) == {"switched_off": 3, "failed_pin": 1}


@pytest.mark.parametrize("fate", ["evicted", "evicted and upgraded", "orphaned", "dropped"])
def test_a_reader_with_a_claim_can_peek_the_rest_of_what_has_left_the_table(local, fate):
    a, b = local.pair()
    producer, reader = GpuClient(a), GpuClient(b)
    data, buffer = producer.attach(producer.memory(KIB, seed=1)), reader.attach(reader.memory(KIB))
    fields = {"ranges": [{"region": data.region, "length": KIB}], "is_on_gpu": False}
    number = producer.lend("x", data, dies_with_client=True, **fields).done.publication
    reference, expected = {"boot": producer.welcome.boot, "publication": number}, checksum(data)
    claim = reader.start_receive(
        a, "x", buffer, has_selection=True, confirm_later=True, **reference
    )
    reader.result(claim)
    if fate == "dropped":
        producer.call(name=b"x", remove={})
    elif fate == "orphaned":
        producer.close()
        a.wait_for(clients=1)
    else:
        producer.lend("x", data, step=1, keep_last=1, **fields)
    if "upgraded" in fate:
        upgrade(a)
    if fate != "dropped":
        reader.receive(a, "x", buffer, mode="peek", **reference)
        assert checksum(buffer) == expected
        for name, mode in (("x", "read"), ("other", "peek")):
            with fails("NOT_FOUND", "stale"):
                reader.receive(a, name, buffer, mode=mode, **reference)
    reader.call(finish={"target": claim})
    with fails("NOT_FOUND", "stale"):
        reader.receive(a, "x", buffer, mode="peek", **reference)
