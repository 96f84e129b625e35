/* What the daemon counts, for `status` and metrics. Loop thread only. */
#pragma once

#include "common/status.h"
#include "common/util.h"
#include "daemon/staged.h"

/* X(name, help): these count microseconds, and are exported in seconds. */
#define DURATION_LIST(X)                                                            \
    X(publish_wait, "Time that successful receives waited for their publish.")      \
    X(buffer_wait, "Time that they waited for a buffer, a registration or a turn.") \
    X(wire, "Time that their content was moving.")

/* X(name, help): these only grow. */
#define COUNTER_LIST(X)                                                                       \
    X(publishes, "Tensors published.")                                                        \
    X(cache_hits, "Receives whose first request had the right metadata.")                     \
    X(cache_misses, "Receives that needed a round trip for the metadata.")                    \
    X(tensor_requests_sent, "TENSOR_REQUEST messages sent.")                                  \
    X(re_requests_sent, "TENSOR_RE_REQUEST messages sent.")                                   \
    X(meta_data_updates_sent, "META_DATA_UPDATE messages sent.")                              \
    X(error_statuses_sent, "ERROR_STATUS messages sent.")                                     \
    X(content_writes, "Tensors whose content was handed to a transport.")                     \
    X(rdma_sent_bytes, "Content bytes sent by RDMA.")                                         \
    X(rdma_received_bytes, "Content bytes received by RDMA.")                                 \
    X(tcp_sent_bytes, "Content bytes sent by TCP.")                                           \
    X(tcp_received_bytes, "Content bytes received by TCP.")                                   \
    X(local_bytes, "Content bytes moved within this host.")                                   \
    X(copied_bytes, "Content bytes that the daemon itself copied or encrypted.")              \
    X(delta_saved_bytes, "Content bytes that deltas spared this host's readers.")             \
    X(gpu_direct_sent_bytes, "Content bytes that RDMA sent straight from GPU memory.")        \
    X(gpu_direct_received_bytes, "Content bytes that RDMA wrote straight to GPU memory.")     \
    X(gpu_fetched_bytes, "Bytes of loans that their lenders copied out of GPU memory.")       \
    X(registrations, "Registrations of clients' memory with an RDMA device.")                 \
    X(work_requests, "RDMA send work requests posted.")                                       \
    X(doorbells, "Calls that posted RDMA send work requests.")                                \
    X(compacted_bytes, "Bytes copied out of mostly empty regions of clients that have gone.") \
    X(parts_requested, "Requests for one part of a tensor.")                                  \
    X(upgrades, "Upgrades in place since the start.")                                         \
    X(links_made, "Links to peers that came up.")                                             \
    X(links_lost, "Links to peers that failed or were reset.")                                \
    X(paths_lost, "Paths that failed while their link went on.")                              \
    X(parts_repeated, "Parts of tensors that were asked for again after a lost path.")        \
    X(refused_connections, "Connections from peers that were refused.")

/* COUNTER_LIST and the durations, as `struct counters` names them. */
#define GROWING_LIST(X) \
    COUNTER_LIST(X)     \
    X(publish_wait_microseconds, ) X(buffer_wait_microseconds, ) X(wire_microseconds, )

/* X(name, help): these say how things stand. */
#define GAUGE_LIST(X)                                                                              \
    X(clients, "Connected clients.")                                                               \
    X(regions, "Shared memory regions held.")                                                      \
    X(memory_bytes, "Size of those regions.")                                                      \
    X(gpu_memory_bytes, "Size of the regions that are GPU memory, which are not in memory_bytes.") \
    X(registered_bytes, "Clients' memory now registered with RDMA devices.")                       \
    X(live_registrations, "Registrations that hold it.")                                           \
    X(queue_pairs, "RDMA queue pairs.")                                                            \
    X(tensors, "Tensors, failures, aborts and promises in the table.")                             \
    X(parked_requests, "Requests that this daemon is serving.")                                    \
    X(receives, "Requests that this daemon has made and not yet ended.")                           \
    X(bookkeeping_bytes, "Range lists, user data and socket buffers held.")                        \
    X(arriving_bytes, "Content that peers may now be sending, within limits.arriving.")            \
    X(draining, "1 while new publishes are refused.")                                              \
    X(debug_tables, "Distinct debug tables held.")                                                 \
    X(debug_table_bytes, "Size of those tables.")

/* Bucket i holds receives that took at most 16 us * 4^i; the last holds the rest. */
#define LATENCY_BUCKETS 13
#define LATENCY_FIRST_BOUND (16 * MICROSECOND)

struct counters {
#define X(name, help) uint64_t name;
    GROWING_LIST(X)
    GAUGE_LIST(X)
#undef X
    uint64_t transfers[STATUS_COUNT];     /* receives, by how they ended */
    uint64_t latency[LATENCY_BUCKETS];    /* of the successful ones; not cumulative */
    uint64_t latency_sum;                 /* nanoseconds */
    uint64_t staged[STAGED_REASON_COUNT]; /* transfers of GPU memory */
    bool last_reload_failed;
    int64_t longest_turn; /* the most CPU time that one turn of the loop has taken */
};
